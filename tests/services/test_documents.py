"""PDFs through running services."""

import contextlib
import secrets
import socket

import pytest

from tectum.v1 import inference_pb2 as api
from tests.support.forked import serving_forked
from tests.support.media import image_part, user
from tests.support.pdfs import A4, drawn, file_part, numbered_pdf, pdf, stream, writing
from tests.support.server import ROOT

EDGE = 96
SIZE = {"size": {"longest_edge": EDGE}}
THREE = numbered_pdf(3)


@pytest.fixture(scope="module")
def server(tiny_vlm):
    with serving_forked(tiny_vlm, "--max-page-seconds=3", "--gateway-memory-bytes=2GiB") as server:
        yield server


def ask(server, *parts, **options):
    return server.chat(user(*parts, "Read it."), mm_processor_kwargs=SIZE, **options)


def test_three_pages_give_the_logprobs_of_their_drawings_sent_as_images(server):
    pages = drawn(THREE, EDGE / max(A4))
    expected = ask(server, *map(image_part, pages))
    assert ask(server, file_part(THREE)).choices == expected.choices
    assert ask(server, *map(image_part, pages[::-1])).logprobs != expected.logprobs


def test_grpc_takes_a_document_and_its_pages(server):
    parts = [api.Part(document=api.Media(data=THREE, pages="3,1")), api.Part(text="Read it.")]
    request = api.GenerateRequest(
        messages=[api.Message(role="user", parts=parts)],
        sampling=api.Sampling(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0),
        mm_processor_kwargs=SIZE,
    )
    logprobs = [response.logprobs[0].chosen.logprob for response in server.stub.Generate(request)]
    assert logprobs == ask(server, file_part(THREE, pages=[3, 1])).logprobs


def test_with_one_page_changed_only_that_page_is_encoded(server):
    options = {"cache_salt": secrets.token_hex(), "mm_processor_kwargs": {"do_image_splitting": 0}}
    revised = pdf([writing("Page 1"), writing("Revised"), writing("Page 3")])
    encoded = []
    for data in (THREE, revised):
        with server.counting() as rise:
            server.chat(user(file_part(data), "Read it."), **options)
        encoded.append(rise["tectum_encoder_units_total:miss"])
    assert encoded == [3, 1]


def test_a_page_that_would_draw_for_hours_is_refused_and_the_next_is_served(server):
    shading = "0 0 m 595 842 l 0 842 l 595 0 l B\n" * 1000
    form = stream(shading, "/Subtype /Form /BBox [0 0 595 842]")
    endless = pdf(["/X Do\n" * 300], resources="/XObject << /X 3 0 R >>", objects=[form])
    response = server.post(
        user(file_part(endless)), mm_processor_kwargs={"size": {"longest_edge": 2048}}
    )
    assert response.status_code == 400
    assert "over 3 s of processor time" in response.text
    assert "--max-page-seconds" in response.text
    ask(server, file_part(THREE))


def test_a_picture_that_memory_cannot_hold_is_refused_instead_of_left_out(server):
    entries = "/Subtype /Image /Width 16000 /Height 16000 /ColorSpace /DeviceGray"
    scan = stream(bytes(16000), f"{entries} /BitsPerComponent 8")
    data = pdf(["595 0 0 842 0 0 cm /I Do"], resources="/XObject << /I 3 0 R >>", objects=[scan])
    response = server.post(user(file_part(data)))
    assert (response.status_code, "--gateway-memory-bytes" in response.text) == (400, True)


def test_links_actions_and_scripts_do_nothing(server, tmp_path):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        touch = f"/S /Launch /F (/usr/bin/touch) /Unix << /P ({tmp_path}/ran) >>"
        script = f"/S /JavaScript /JS (app.launchURL\\('{url}'\\))"
        outside = "/Subtype /Image /Width 8 /Height 8 /ColorSpace /DeviceGray /BitsPerComponent 8"
        objects = [
            f"<< {outside} /F {file} /Length 0 >>\nstream\n\nendstream"
            for file in (f"<< /FS /URL /F ({url}) >>", f"({ROOT}/README.md)")
        ]
        active = pdf(
            [writing("Page 1") + "300 0 0 300 0 0 cm /A Do /B Do"],
            page=f"/AA << /O << /S /URI /URI ({url}) /Next << {touch} >> >> >>",
            resources="/XObject << /A 3 0 R /B 4 0 R >>",
            catalog=f"/OpenAction << {script} >> /AcroForm << /Fields [] >>",
            objects=objects,
        )
        plain = ask(server, file_part(numbered_pdf(1)))
        assert ask(server, file_part(active)).choices == plain.choices
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not list(tmp_path.iterdir())
