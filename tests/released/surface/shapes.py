"""The fields of a JSON document, without the values that differ from one answer to the next."""

# Clients branch on these, so their values are part of the shape.
_CONSTANTS = {"object", "role", "type", "finish_reason", "code", "param", "owned_by", "ending"}
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}
# The keys of this one are tokens.
_MAP = "logprobs.top_logprobs[]"


def shape(document):
    """Each field's path, and its types. A null has no type, since it says only that it is there."""
    found = {}
    _walk(document, "", found)
    return {path: sorted(kinds) for path, kinds in sorted(found.items())}


def _walk(value, path, found):
    if isinstance(value, dict):
        for key, item in value.items():
            name = "*" if path.endswith(_MAP) else key
            _walk(item, f"{path}.{name}".removeprefix("."), found)
    elif isinstance(value, list):
        if not value:
            found.setdefault(f"{path}[]", set())
        for item in value:
            _walk(item, f"{path}[]", found)
    else:
        kinds = found.setdefault(path, set())
        if value is not None:
            is_constant = path.rpartition(".")[2] in _CONSTANTS
            kinds.add(repr(value) if is_constant else _TYPES[type(value)])
