"""A live session on the default model."""

from PIL import Image
from skimage import data

from tests.support.live import assert_is_the_ordinary_answer, started, uncached_tokens
from tests.support.media import encode


def test_it_sees_what_has_come_into_view_and_answers_as_an_ordinary_request_does(server):
    cup, rocket, cat = (
        encode(Image.fromarray(photo), "JPEG")
        for photo in (data.coffee(), data.rocket(), data.chelsea())
    )
    with started(server, window_frames=2) as session:
        assert [session.show(file)["kept"] for file in (cup, cup, rocket, cat)] == [1, 0, 1, 1]
        answer = session.ask("What animal do you see?", max_tokens=16)
    assert answer["frames"] == [2, 3]
    assert "cat" in answer["text"].lower()
    assert uncached_tokens(answer) < 32
    assert_is_the_ordinary_answer(
        server, session, answer, text="What animal do you see?", max_tokens=16
    )
