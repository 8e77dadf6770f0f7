"""Tectum: a server for vision-language models, and its Python clients."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tectum.client import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The clients are imported on first use, so that the services and `--help` start quickly."""
    if name[0].isupper() or name == "fetch_image":
        return getattr(importlib.import_module("tectum.client"), name)
    raise AttributeError(f"module 'tectum' has no attribute {name!r}")
