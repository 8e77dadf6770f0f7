"""Each page of a PDF is an image, drawn as a viewer shows it, at the size that the model uses."""

import base64
import math

import numpy as np
import pytest

from tectum.gateway.media import pdf as pdf_reader
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.page_ranges import PageRanges
from tectum.runtime.errors import ContextLengthExceeded, InvalidRequest
from tectum.runtime.file_formats import is_pdf
from tectum.runtime.settings import Settings
from tests.support.media import clip, data_url, encode, image_part, picture, user, video_part
from tests.support.pdfs import A4, drawn, file_part, numbered_pdf, pdf, stream, writing
from tests.support.prompts import pixels_of, prompt_for
from tests.support.tiny_families import WITH_MEDIA

THREE = numbered_pdf(3)
SMALL = {"mm_processor_kwargs": {"max_pixels": 128 * 128}}


@pytest.fixture(scope="module")
def model(tiny):
    return RegisteredModel(Checkpoint(tiny("qwen3_vl")))


@pytest.fixture
def drawings(monkeypatch):
    """The index of each page that is drawn."""
    indices, render = [], pdf_reader.render_page

    def noting(data, index, *rest):
        indices.append(index)
        return render(data, index, *rest)

    monkeypatch.setattr(pdf_reader, "render_page", noting)
    return indices


def shown(data):
    return np.asarray(pdf_reader.render_page(data, 0, lambda size: 1, 2**28, lambda _: None))


def units(model, *parts, **fields):
    return prompt_for(model, user(*parts), **SMALL | fields).plan.units


@pytest.mark.parametrize("family", WITH_MEDIA)
def test_a_pdf_gives_the_prompt_of_its_drawn_pages(tiny, family):
    model = RegisteredModel(Checkpoint(tiny(family)))
    planner, two = model.load_planner(), numbered_pdf(2)
    pages = drawn(two, planner.page_scale(A4, planner.default_options))
    uncached = Settings(pixel_cache_bytes=1, pixel_spill_bytes=1)
    whole = prompt_for(model, user(file_part(two), "Read."), settings=uncached)
    apart = prompt_for(model, user(*map(image_part, pages), "Read."))
    assert whole.plan.token_ids.tolist() == apart.plan.token_ids.tolist()
    assert whole.plan.units == apart.plan.units
    assert np.array_equal(pixels_of(whole)[-1].rgb, pixels_of(apart)[-1].rgb)


@pytest.mark.parametrize("size", [A4, (2480, 3508), (60, 85)])
@pytest.mark.parametrize(
    ("options", "pixels"),
    [({"max_pixels": 2**24}, 2e6), ({"max_pixels": 10**5}, 1e5), ({"min_pixels": 3 * 10**6}, 3e6)],
)
def test_a_page_gets_the_models_pixels_whatever_size_it_declares(model, size, options, pixels):
    planner = model.load_planner()
    scale = planner.page_scale(
        size, planner.default_options.model_copy(update={"max_pixels": 2**24} | options)
    )
    assert math.prod(size) * scale**2 == pytest.approx(pixels)


@pytest.mark.parametrize("size", [(14400, 3), (3, 14400), (10**7, 10**7), (0, 0)])
def test_a_page_of_any_shape_is_shown(model, size):
    assert len(prompt_for(model, user(file_part(pdf([""], size)))).plan.units) == 1


@pytest.mark.parametrize(
    ("pages", "numbers"),
    [("2", [2]), (3, [3]), ([3, 1], [3, 1]), (" 2 - , 1", [2, 3, 1]), ("1\N{EN DASH}2", [1, 2])],
)
def test_a_request_chooses_pages(model, pages, numbers):
    every = units(model, file_part(THREE))
    expected = [every[number - 1] for number in numbers]
    assert list(units(model, file_part(THREE, pages=pages))) == expected
    assert list(units(model, file_part(THREE) | {"pages": pages})) == expected
    assert PageRanges.parse(str(PageRanges.parse(pages))) == PageRanges.parse(pages)


@pytest.mark.parametrize("pages", ["0", "3-1", "-2", "a", "", "1,,2", [], [0], "1.5", "9" * 10])
def test_bad_pages_are_refused_with_an_example(pages):
    with pytest.raises(InvalidRequest, match=r"numbers from 1 .* such as '1-3,7,10-'"):
        PageRanges.parse(pages)


def test_a_range_may_end_past_the_last_page():
    assert PageRanges.parse("2-9,1").numbers(3) == [2, 3, 1]


def test_pages_that_are_missing_or_doubled_are_named(model):
    for pages in ("4", "1,4-5", "4-"):
        with pytest.raises(InvalidRequest, match="asks for page 4, but the last is 3"):
            units(model, file_part(THREE, pages=pages))
    with pytest.raises(InvalidRequest, match="asks for page 2, but the last is 1"):
        units(model, image_part(picture(0)) | {"pages": "2"})
    with pytest.raises(InvalidRequest, match="page 2 twice"):
        PageRanges.parse("2-,1-2")


def test_only_the_chosen_pages_are_drawn_and_counted(model, drawings):
    long, limit = numbered_pdf(300), Settings(limit_mm_per_prompt={"image": 2})
    assert len(units(model, file_part(long, pages="150,299"), settings=limit)) == 2
    with pytest.raises(InvalidRequest, match=r"300 pages, over the limit of 2 .*--limit-mm-per"):
        units(model, file_part(long), settings=limit)
    assert drawings == [149, 298]


def test_a_document_too_long_for_the_context_is_refused_after_one_page(model, drawings):
    with pytest.raises(ContextLengthExceeded):
        units(model, file_part(numbered_pdf(300)), max_model_len=2000)
    assert drawings == [0]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_rotated_page_is_turned_clockwise(degrees):
    corner = "1 0 0 rg 0 0 40 20 re f"
    upright, turned = (shown(pdf([corner], (100, 60), f"/Rotate {d}")) for d in (0, degrees))
    assert np.array_equal(turned, np.rot90(upright, -degrees // 90))


def test_only_the_crop_box_is_shown():
    pixels = shown(pdf(["0 0 50 50 re f"], (100, 100), "/CropBox [0 0 50 40]"))
    assert (pixels.shape, pixels.max()) == ((40, 50, 3), 0)


@pytest.mark.parametrize("has_appearance", [True, False])
def test_a_filled_form_shows_its_values(has_appearance):
    """Many programs fill in only the value, and leave drawing it to the viewer."""
    font = "<< /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"

    def ink(value):
        field = f"/Subtype /Widget /FT /Tx /T (total) /V ({value}) /Rect [20 20 180 60] /F 4"
        field += " /AP << /N 4 0 R >>" if has_appearance else " /DA (/F1 24 Tf 0 g)"
        entries = f"/Subtype /Form /BBox [0 0 160 40] /Resources {font}"
        objects = [f"<< {field} >>", stream(writing(value, 4, 10, 24), entries)]
        form = f"/AcroForm << /Fields [3 0 R] /DR {font} >>"
        data = pdf([""], (200, 80), "/Annots [3 0 R]", catalog=form, objects=objects)
        return int((shown(data) < 255).sum())

    assert ink("") == 0 < ink("1") < ink("1234.56")


LOCK = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"
XFA = "/NeedsRendering true /AcroForm << /Fields [] /XFA 3 0 R >>"
HUGE = stream(b"", "/Subtype /Image /Width 60000 /Height 60000 /BitsPerComponent 8")
REFUSED = {
    "is encrypted": pdf([""], objects=[LOCK], trailer="/Encrypt 3 0 R /ID [<00> <00>]"),
    "is damaged: it is cut short": THREE[: len(THREE) * 2 // 3],
    "is damaged: Failed to load document": b"%PDF-1.7\nnothing",
    "is damaged: Failed to (load page|get page)": THREE.replace(b"/Kids [3 0", b"/Kids [99 0"),
    "dynamic XFA form": pdf([""], catalog=XFA, objects=[stream("<xdp/>")]),
    "page 1: 60000x60000 .*--max-media-pixels": pdf(
        ["/I Do"], resources="/XObject << /I 3 0 R >>", objects=[HUGE]
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_shown_is_refused_with_the_cause(model, cause):
    with pytest.raises(InvalidRequest, match=cause):
        units(model, file_part(REFUSED[cause]))


def test_a_file_is_read_however_it_was_saved_and_sent(model):
    encoded = base64.b64encode(THREE + bytes(9000)).decode()
    spellings = [
        file_part(b"\xef\xbb\xbf\r\n" + THREE),
        file_part(THREE + b"\n<html>an advert</html>"),
        file_part(THREE.replace(b"startxref\n", b"startxref\n1")),
        {"type": "file", "file": {"file_data": encoded}},
        {"type": "file", "file": {"file_data": encoded.replace("A", "%41"), "filename": "a.txt"}},
        {"type": "file", "file": {"file_data": base64.encodebytes(THREE + bytes(9000)).decode()}},
        image_part(THREE),
    ]
    assert {tuple(units(model, part)) for part in spellings} == {
        tuple(units(model, file_part(THREE)))
    }


def test_a_picture_that_quotes_the_signature_is_no_pdf():
    assert not is_pdf(encode(picture(0), "JPEG", comment=b"%PDF-1.7"))


def test_any_other_file_is_taken_for_what_it_is(model):
    def attached(data, media_type):
        return {"type": "file", "file": {"file_data": data_url(data, media_type)}}

    def plan(part):
        prompt = prompt_for(model, user(part, "What?"))
        return prompt.plan.token_ids.tolist(), prompt.plan.units

    image, video = encode(picture(0)), clip([picture(1)])
    assert plan(attached(image, "text/plain")) == plan(image_part(image))
    assert plan(attached(video, "application/octet-stream")) == plan(video_part(video))
    assert plan(attached("BMW,Köln".encode("utf-8-sig"), "text/csv")) == plan("BMW,Köln")
    assert plan(attached(b"BMW,Bonn", "text/csv")) == plan("BMW,Bonn")
    with pytest.raises(ValueError, match="must be saved as UTF-8"):
        plan(attached("BMW,Köln".encode("utf-16"), "text/csv"))
