"""What --encoder-quantization int8 costs the default model, on photographs and pictures of text."""

import itertools
import textwrap

import pytest
from PIL import Image, ImageDraw, ImageFont
from skimage import data

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.in_process import InProcess
from tests.support.reference import Case

NOTICE = (
    "The north bridge will be closed from Monday 14 March until the end of April, while its deck "
    "is replaced. Buses 7 and 23 will stop at Mill Lane instead. A ferry for walkers and cyclists "
    "leaves the old quay every twenty minutes between 6:30 and 21:00, and costs nothing. Shops on "
    "both banks stay open as usual. Residents who need a parking permit should write to the "
    "harbour office, giving their name, their address and the number of their car."
)
INVOICE = (
    "Invoice 20418\nHartley Garden Supply, 9 Orchard Road\n\n3 bags of compost   17.85\n"
    "12 tomato plants   26.40\n1 watering can   11.99\n40 bamboo canes   8.20\n\n"
    "Total   64.44\nPayment is due within 30 days."
)
RECIPE = (
    "Lentil soup for four. Soften two onions and three carrots in olive oil. Add 250 grams of red "
    "lentils, a spoon of cumin and a litre of stock. Simmer for 25 minutes, blend half of it, and "
    "finish with the juice of one lemon. It keeps for three days in a cold place."
)
ABOUT_PHOTOS = ("Describe this photo in detail.", "List everything that you can see, and where.")
ABOUT_TEXT = ("Transcribe all of the text.", "What is this document about? Explain in detail.")
UP_TO_FIVE_TILES = {"size": {"longest_edge": 1024}}
TOKENS = 100


def page(text, points, columns, ink="black", paper="white"):
    lines = (textwrap.fill(line, columns) for line in text.split("\n"))
    image = Image.new("RGB", (900, 700), paper)
    ImageDraw.Draw(image).text((40, 40), "\n".join(lines), ink, ImageFont.load_default(points))
    return image


def cases():
    photos = [data.coffee(), data.astronaut(), data.chelsea(), data.rocket(), data.camera()]
    photos.append(data.stereo_motorcycle()[0])
    texts = [page(NOTICE, 24, 70), page(INVOICE, 40, 40), page(RECIPE, 34, 46, "white", "navy")]
    texts.append(Image.fromarray(data.page()))
    pairs = itertools.chain(
        itertools.product(map(Image.fromarray, photos), ABOUT_PHOTOS),
        itertools.product(texts, ABOUT_TEXT),
    )
    return [Case((image.convert("RGB"), question), UP_TO_FIVE_TILES) for image, question in pairs]


def sampled_answer(server, case, seed):
    """Sampled text is harder to predict than greedy text, which soon repeats itself.

    It may not end early, because what follows the end has little to do with the picture.
    """
    length = {"min_tokens": TOKENS, "max_tokens": TOKENS, "ignore_eos": False}
    return case.ask(server, temperature=1, seed=seed, **length).token_ids


@pytest.mark.slow
def test_the_top_token_is_float32s_at_95_percent_of_2000_positions(server):
    model = RegisteredModel(Checkpoint.find(DEFAULT_MODEL, with_weights=True))
    sides = InProcess(model, encoder_quantization="int8"), InProcess(model, dtype="float32")
    agreements = []
    for seed, case in enumerate(cases()):
        answer = sampled_answer(server, case, seed)
        ours, exact = (side.logits(case, answer).argmax(1) for side in sides)
        agreements += (ours == exact).tolist()
    print(f"the int8 tower agrees with float32 at {sum(agreements)} of 2000 positions")
    assert len(agreements) == 2000
    assert sum(agreements) >= 1900
