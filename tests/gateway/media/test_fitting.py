"""How Qwen-VL's long videos are fitted to the context. Nothing is decoded."""

from fractions import Fraction

import pytest

from tectum.gateway.media.fitting import UnfittedVideo, fit_videos
from tectum.gateway.media.items import FetchedMedia, VideoItem, VideoMetadata, unit_shapes
from tectum.gateway.media.video.sampling import sample_frames, thin_evenly
from tectum.gateway.media.video.units import video_layout
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import ContextLengthExceeded
from tectum.runtime.settings import Settings
from tests.support.media import clip, picture, user, video_part
from tests.support.prompts import pixels_of, prompt_for

PUBLISHED = {"min_pixels": 3136, "max_pixels": 12845056}  # As Qwen2-VL and 2.5-VL have them.


@pytest.fixture(scope="module")
def model(tiny):
    return RegisteredModel(Checkpoint(tiny("qwen2_5_vl")))


def fit_1080p(model, seconds, context, may_thin=True, **kwargs):
    """The frames that are used, and the tokens of each pair."""
    planner = model.load_planner()
    options = planner.default_options.model_copy(update=PUBLISHED | kwargs)
    metadata = VideoMetadata(duration=Fraction(seconds), size=(1920, 1080))
    media = FetchedMedia(b"", b"", options, b"", 2**28)
    sampled = sample_frames(metadata, Fraction(2))
    item = VideoItem(planner, media, metadata, thin_evenly(sampled, 768))
    video = UnfittedVideo(item, sampled, may_thin)

    def count_tokens(layouts):
        return 30 + sum(shape.rows for shape in unit_shapes(layouts[0]))

    fitted = video.fitted(fit_videos([video], count_tokens, context, 2048))
    return fitted.clip.count, unit_shapes(video_layout(fitted))[0].rows


@pytest.mark.parametrize(
    ("seconds", "context", "frames", "tokens"),
    [
        (11, 2**15, 22, 39 * 69),  # It fits as it is.
        (12, 2**15, 24, 20 * 36),
        (41, 2**15, 82, 20 * 36),
        (82, 2**15, 82, 20 * 36),
        (384, 2**17, 768, 12 * 23),  # Its 384 pairs share 115,200 tokens.
    ],
)
def test_frames_are_lowered_to_qwens_budget_before_any_is_dropped(
    model, seconds, context, frames, tokens
):
    assert fit_1080p(model, seconds, context) == (frames, tokens)


def test_frames_that_the_request_chose_are_made_smaller_but_never_dropped(model):
    assert fit_1080p(model, 41, 2**15, may_thin=False) == (82, 720)
    with pytest.raises(ContextLengthExceeded):
        fit_1080p(model, 82, 2**15, may_thin=False)


def test_fitting_keeps_to_the_pixels_that_were_asked_for(model):
    assert fit_1080p(model, 82, 2**15, min_pixels=1920 * 1080) == (21, 38 * 68)
    assert fit_1080p(model, 384, 2**15, max_pixels=100 * 28**2) == (384, 7 * 13)


def test_smaller_frames_are_reported_and_have_the_pixels_of_their_shape(model):
    message = user(video_part(clip([picture(0, (1120, 840)), picture(1, (1120, 840))], 1, 1)))
    settings = Settings(mm_processor_kwargs=PUBLISHED)
    whole = prompt_for(model, message, settings=settings)
    fitted = prompt_for(model, message, settings=settings, max_model_len=2200)
    assert (whole.scaled_media, fitted.scaled_media, fitted.video_frames) == ([], [0], [4])
    assert [unit.rows for unit in fitted.plan.units] == [24 * 32] * 2
    assert pixels_of(fitted)[0].rgb.shape == (2, 24 * 28, 32 * 28, 3)
