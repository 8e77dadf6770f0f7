"""PDFs that the tests write for themselves, and their pages as a viewer draws them."""

import zlib

import pypdfium2

from tests.support.media import data_url

A4 = (595, 842)
_FONT = "/Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"


def stream(content, entries=""):
    packed = zlib.compress(content if isinstance(content, bytes) else content.encode())
    head = f"<< {entries} /Filter /FlateDecode /Length {len(packed)} >>\nstream\n"
    return head.encode() + packed + b"\nendstream"


def writing(text, x=60, y=700, points=48):
    return f"BT /F1 {points} Tf {x} {y} Td ({text}) Tj ET\n"


def pdf(contents, size=A4, page="", resources="", catalog="", objects=(), trailer=""):
    """A page for each content stream. `objects` are numbered from 3, for the entries to name."""
    first_page = 3 + len(objects)
    kids = " ".join(f"{first_page + 2 * index} 0 R" for index in range(len(contents)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
        *objects,
    ]
    for content in contents:
        bodies.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] {page} "
            f"/Resources << {_FONT} {resources} >> /Contents {len(bodies) + 2} 0 R >>"
        )
        bodies.append(stream(content))
    file, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
    for number, body in enumerate(bodies, start=1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body.encode() if type(body) is str else body)
    count = len(bodies) + 1
    ending = f"trailer\n<< /Size {count} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + f"xref\n0 {count}\n{table}{ending}".encode()


def numbered_pdf(count, **options):
    return pdf([writing(f"Page {number}") for number in range(1, count + 1)], **options)


def drawn(data, scale):
    return [page.render(scale).to_pil() for page in pypdfium2.PdfDocument(data)]


def file_part(data, **fields):
    file = {"filename": "a.pdf", "file_data": data_url(data, "application/pdf"), **fields}
    return {"type": "file", "file": file}
