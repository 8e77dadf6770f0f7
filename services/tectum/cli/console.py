"""Where the commands print their tables and reports."""

import sys
import unicodedata

from rich.console import Console

_UNLIMITED_WIDTH = 100_000


def report_console() -> Console:
    """For a pipe or a file, rich assumes 80 columns, and would wrap lines and cut figures short."""
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, highlight=False)


def printable(text: str) -> str:
    """A picture can talk a model into writing escape codes, which a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) != "Cc")
