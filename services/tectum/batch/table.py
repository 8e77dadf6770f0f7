"""A row for each file, as CSV or as JSON Lines."""

import csv
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

from tectum.batch.files import Json, error_message
from tectum.protocol.media_notes import media_notes

TABLE_SUFFIXES = (".csv", ".jsonl")
_OWN_COLUMNS = ("file", "warning", "error")
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class FileResult:
    answer: Any = None  # Text or, under a schema, any JSON value.
    warning: str = ""
    error: str = ""

    @classmethod
    def of(cls, result: Json, *, has_schema: bool) -> Self:
        if result["error"] is not None:
            return cls(error=error_message(result["error"]))
        body = result["response"]["body"]
        (choice,) = body["choices"]
        text = (choice["message"]["content"] or "").strip()
        notes = media_notes(body["usage"].get("prompt_tokens_details") or {})
        cut = f"the answer was cut after {body['usage']['completion_tokens']} tokens (--max-tokens)"
        is_cut = choice["finish_reason"] == "length"
        if not has_schema:
            return cls(text, "; ".join([*notes, cut] if is_cut else notes))
        try:
            answer = json.loads(text)
            json.dumps(answer, allow_nan=False)
        except (ValueError, RecursionError) as error:
            return cls(error=cut if is_cut else f"the answer is not usable JSON: {error}")
        return cls(answer, "; ".join(notes))


def write_table(path: Path, rows: Sequence[tuple[str, FileResult]], fields: Iterable[str]) -> None:
    """In one move, so that the table is whole whenever it is read. `fields` are the schema's."""
    is_csv = path.suffix.lower() == ".csv"
    draft = path.with_name(f".{path.name}.draft")
    # Without the byte order mark, Excel reads CSV in a legacy encoding.
    encoding = "utf-8-sig" if is_csv else "utf-8"
    with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        if is_csv:
            _write_csv(file, rows, fields)
        else:
            for name, result in rows:
                notes = {"warning": result.warning or None, "error": result.error or None}
                file.write(json.dumps({"file": name, "answer": result.answer, **notes}) + "\n")
    draft.replace(path)


def _write_csv(file: TextIO, rows: Sequence[tuple[str, FileResult]], fields: Iterable[str]) -> None:
    cells = [{} if result.error else _cells_of(result.answer) for _, result in rows]
    names = [*dict.fromkeys([*fields, *(name for row in cells for name in row)])] or ["answer"]
    headings = [f"answer.{name}" if name in _OWN_COLUMNS else name for name in names]
    # Text is always quoted, because in some countries a semicolon would begin another cell.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, ["file", *headings, "warning", "error"]))
    for (name, result), row in zip(rows, cells, strict=True):
        values = [name, *map(row.get, names), result.warning, result.error]
        writer.writerow(map(_cell, values))


def _cells_of(answer: object) -> Mapping[str, object]:
    return answer if isinstance(answer, dict) else {"answer": answer}


def _cell(value: object) -> object:
    if value is None:
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    # A picture can talk a model into writing a formula, and a file's name can be one. Spreadsheets
    # skip blanks before it, and some take its full-width forms too.
    shown = "".join(c for c in unicodedata.normalize("NFKC", value) if c.isprintable()).lstrip()
    return f"'{value}" if shown.startswith(_FORMULA_STARTS) else value
