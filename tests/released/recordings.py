"""What was recorded from each release, and how today's code is compared with it."""

import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
RELEASES = sorted(path for path in FOLDER.iterdir() if re.fullmatch("[0-9a-f]{7,40}", path.name))

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def read(file):
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in file.read_text().splitlines()]
    return json.loads(file.read_text())


def lost(recorded, today, path=""):
    """What `today` lacks of `recorded`. Dicts and lists may have grown; the rest must be equal."""
    if isinstance(recorded, dict) and isinstance(today, dict):
        losses = []
        for key, value in recorded.items():
            if key in today:
                losses += lost(value, today[key], f"{path}{key}: ")
            else:
                losses.append(f"{path}{key} is gone")
        return losses
    if isinstance(recorded, list) and isinstance(today, list):
        return [f"{path}{item!r} is gone" for item in recorded if item not in today]
    return [] if recorded == today else [f"{path}{recorded!r} is now {today!r}"]
