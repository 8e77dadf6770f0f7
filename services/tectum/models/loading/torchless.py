"""Using transformers for configs and tokenizers without letting it load its model machinery."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def torch_hidden() -> Iterator[None]:
    """Keeps transformers from importing torch and torchvision: seconds, and half a gigabyte.

    transformers remembers that they were missing. So a process that needs transformers' own models
    must import torch before it gets here.
    """
    hidden = [name for name in ("torch", "torchvision") if name not in sys.modules]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
