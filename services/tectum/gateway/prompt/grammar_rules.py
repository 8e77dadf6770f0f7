"""The smallest pieces of a grammar, in llguidance's dialect of Lark."""

import json

from tectum.gateway.prompt.lenient_schema import without_unenforceable
from tectum.gateway.request import Json
from tectum.runtime.errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 2**20
# The spacing of JSON is fixed, because a model that may write any whitespace can get stuck on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Rules = dict[str, str]  # Each rule's body, by its name.

ANY_TEXT = "/(?s:.*)/"


def check_grammar_length(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(
            f"the schemas come to {characters} characters, over the limit of "
            f"{MAX_GRAMMAR_CHARACTERS}"
        )


def json_rule(schema: Json, *, lenient: bool) -> str:
    if lenient:
        schema = without_unenforceable(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": lenient}})


def tag_rule(tag: str, token_id: int | None) -> str:
    """The tag as a single token if the vocabulary has it, and otherwise as text."""
    return literal(tag) if token_id is None else f"<[{token_id}]>"


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
