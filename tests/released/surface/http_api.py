"""What a gateway does with a case of `http_cases.py`: its answer's shape, and each field's effect.

A nested object may ignore a field that it does not know, so a status of 200 proves little. Each
field is therefore also left out, to see whether the answer changes.
"""

import copy
import functools
import json

from tests.released.surface.shapes import shape
from tests.support.media import clip, data_url, encode, picture

# Stored cases hold these names in place of the files.
IMAGE, LARGE_IMAGE, VIDEO = "$IMAGE", "$LARGE_IMAGE", "$VIDEO"
# The keys within these are the client's own.
_OPAQUE = {"schema", "json", "guided_json", "parameters", "logit_bias"}
_VARYING = {"id", "created", "cached_tokens"}


def observe(gateway, case):
    body = case.get("body", {}) | case.get("fields", {})
    response = _send(gateway, case, body)
    observed = {
        "status": response.status_code,
        "media_type": response.headers["content-type"].partition(";")[0],
        "shape": shape(_document(response)),
        "effective": [],
    }
    for path in _paths(case.get("fields", {})):
        other = _send(gateway, case, case["body"] | _without(case["fields"], path))
        if other.status_code == 200 and _essence(other) != _essence(response):
            observed["effective"].append(".".join(map(str, path)))
    return observed


@functools.cache
def _media_urls():
    return {
        IMAGE: data_url(encode(picture(0))),
        LARGE_IMAGE: data_url(encode(picture(0, (640, 480)), "JPEG")),
        VIDEO: data_url(clip([picture(seed) for seed in range(4)]), "video/mp4"),
    }


def _send(gateway, case, body):
    method, path = case["route"].split()
    text = json.dumps(body)
    for name, url in _media_urls().items():
        text = text.replace(name, url)
    content = text if method == "POST" else None
    headers = {"content-type": "application/json"} | case.get("headers", {})
    return gateway.http.request(method, path, content=content, headers=headers)


def _is_stream(response):
    return response.headers["content-type"].startswith("text/event-stream")


def _document(response):
    if not _is_stream(response):
        return response.json()
    *events, ending = [event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1]]
    chunks = [json.loads(event) for event in events]
    document = {"chunk": [chunk for chunk in chunks if chunk["choices"]], "ending": ending}
    if not chunks[-1]["choices"]:
        document["usage_chunk"] = chunks[-1]
    return document


def _essence(response):
    """What the same request always gets. How tokens are grouped into chunks depends on timing."""
    if _is_stream(response):
        return shape(_document(response))
    return response.json(object_hook=lambda d: {k: v for k, v in d.items() if k not in _VARYING})


def _paths(value, path=()):
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _paths(item, (*path, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*path, key)
            if key not in _OPAQUE:
                yield from _paths(item, (*path, key))


def _without(fields, path):
    remaining = parent = copy.deepcopy(fields)
    for step in path[:-1]:
        parent = parent[step]
    del parent[path[-1]]
    return remaining
