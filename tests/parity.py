"""`make parity MODEL=...`: any real checkpoint, through the services, against transformers."""

import sys

import numpy as np
import torch
import torchvision  # noqa: F401  Before Tectum can hide it from transformers.
from PIL import Image
from skimage import data

from tests.support.in_process import InProcess
from tests.support.reference import TOLERANCE, Reference, error_ratios, greedy, standard_cases
from tests.support.server import serving, together

TOKENS = 32


def main(name):
    reference, rocket = Reference(name), Image.fromarray(data.rocket())
    scenes = [rocket.crop((left, 60, left + 400, 360)) for left in (0, 120, 240)]
    images = (
        Image.fromarray(data.coffee()).crop((0, 120, 600, 260)),
        Image.fromarray(data.chelsea()).crop((150, 0, 290, 300)),
    )
    cases = standard_cases(reference, *images, scenes)
    inputs = {title: reference.inputs(case) for title, case in cases.items()}

    # One copy of the model is in memory at a time.
    model = reference.model()
    exact = {title: greedy(model, inputs[title], TOKENS) for title in cases}
    del model
    model = reference.model(torch.bfloat16)
    theirs = {t: greedy(model, inputs[t], TOKENS, forced=exact[t].token_ids).logits for t in cases}
    del model
    model = InProcess(reference.ours)
    ours = {title: model.logits(case, exact[title].token_ids) for title, case in cases.items()}
    del model
    longest = max(len(result.prompt_token_ids) for result in exact.values())
    with serving(name, "--dtype=float32", f"--max-model-len={longest + TOKENS}") as server:
        answers = together(
            [lambda case=case: case.ask(server, max_tokens=TOKENS) for case in cases.values()]
        )

    print(f"{'':18}{'tokens':>8}{'float32 logprobs':>18}{'bf16 error over theirs':>24}")
    passed = True
    for title, answer in zip(cases, answers, strict=True):
        expected = exact[title]
        same = (answer.prompt_token_ids, answer.token_ids) == (
            expected.prompt_token_ids,
            expected.token_ids,
        )
        gap = np.abs(np.array(answer.logprobs) - expected.logprobs.numpy()).max()
        ratio = max(error_ratios(ours[title], theirs[title], expected.logits))
        print(f"{title:18}{'equal' if same else 'DIFFER':>8}{gap:18.1e}{ratio:24.2f}")
        passed &= same and gap <= TOLERANCE and ratio <= 1.5
    print("passed" if passed else f"FAILED: the limits are {TOLERANCE} and 1.5")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
