"""Parsers for the values of flags. Each raises ValueError, saying what it expected."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", text.strip().lower())
    count = int(Decimal(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < count < 2**63:
        raise ValueError("expected a positive size such as 1048576 or 1MiB")
    return count


def format_bytes(count: int) -> str:
    """A short spelling that `byte_count` reads back, rounded up."""
    for unit in ("GiB", "MiB", "KiB"):
        size = _UNITS[unit[:2].lower()]
        if count >= size:
            return f"{math.ceil(count / size * 10) / 10:g}{unit}"
    return str(count)


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parse


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text.strip())
    units = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return integer(2)(str(int(Decimal(match[1]) * units[match[2]])) if match else text)


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise ValueError(f"expected a number from {least:g} to {most:g}")
        return value

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text

    return parse


def boolean(text: str) -> bool:
    return one_of("true", "false")(text.lower()) == "true"


def address(text: str) -> str:
    if not re.fullmatch(r"\S+:\d{1,5}", text):
        raise ValueError("expected HOST:PORT")
    return text


def api_key(text: str) -> str:
    if not re.fullmatch(r"[!-+\--~]+", text):
        raise ValueError("expected printable ASCII with no spaces or commas")
    return text


def folder(text: str) -> str:
    if not text or not Path(text).expanduser().is_dir():
        raise ValueError("expected a folder that exists")
    return str(Path(text).expanduser())


def named_path(text: str) -> str:
    """NAME=PATH, which vLLM also takes as JSON."""
    if text.startswith("{"):
        fields = json_object(text)
        text = f"{fields.get('name', '')}={fields.get('path', '')}"
    if not all(text.partition("=")):
        raise ValueError("expected NAME=PATH")
    return text


def item_limits(text: str) -> dict[str, int]:
    """{"image": 2}, {"image": {"count": 2}} or image=2."""
    if text.startswith("{"):
        given = {
            k: v.get("count") if isinstance(v, dict) else v for k, v in json_object(text).items()
        }
    else:
        given = {
            kind.strip(): count for kind, _, count in (p.partition("=") for p in text.split(","))
        }
    if not given.keys() <= {"image", "video", "audio"}:
        raise ValueError('expected counts by kind, such as {"image": 4, "video": 1}')
    return {kind: integer(0)(str(count)) for kind, count in given.items()}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"expected a JSON object ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return value
