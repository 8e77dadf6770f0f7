"""Makes decode's model write what a test tells it to, as far as a grammar allows.

A request's seed names a file in the folder SCRIPTS, which has a list of token ids for each choice.
A request with any other seed, or with none, gets default.json.
The real sampler still chooses, from logits that favour the script's token for the position.
"""

import json
import os
import time
from functools import cache
from pathlib import Path

import numpy as np

from tectum.decode.sampling import host

# At this entry the pod that has FRAGILE set dies. Any other writes the entry after it instead.
CRASH = -1


@cache
def _scripts(seed):
    folder = Path(os.environ["SCRIPTS"])
    path = folder / f"{seed}.json"
    return json.loads((path if path.exists() else folder / "default.json").read_text())


def _scripted_token(state):
    script = _scripts(state.sampling.seed)[state.choice]
    position = state.num_output_tokens
    if script[position : position + 1] == [CRASH] and "FRAGILE" in os.environ:
        time.sleep(0.5)  # Lets the tokens so far leave.
        os._exit(1)
    script = [token_id for token_id in script if token_id != CRASH]
    return script[min(position, len(script) - 1)]


def patch():
    def sample_from_script(logits, state, sample=host.sample):
        logits = np.zeros_like(logits)
        logits[_scripted_token(state)] = 100
        return sample(logits, state)

    host.sample = sample_from_script
