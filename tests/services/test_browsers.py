"""CORS, and the server's description of itself."""

import jsonschema
import pytest

from tests.support.conversation import chat_messages, messages_body, responses_body
from tests.support.forked import serving_forked

PAGE = "https://app.example.com"
ASKING = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os",
}


@pytest.fixture(scope="module")
def server(tiny_llama):
    flags = [f'--allowed-origins=["{PAGE}/"]', "--api-key=key", "--root-path=/llm"]
    with serving_forked(tiny_llama, *flags) as server:
        yield server


def test_an_allowed_page_passes_the_preflight_with_no_key_and_can_read_every_answer(server):
    preflight = server.http.options("/v1/responses", headers={"origin": PAGE, **ASKING})
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    body = {"input": "Hi", "max_output_tokens": 2, "stream": True}
    for key, status in (("key", 200), ("wrong", 401)):
        headers = {"origin": PAGE, "x-api-key": key}
        response = server.http.post("/llm/v1/responses", json=body, headers=headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            status,
            PAGE,
        )
        assert "retry-after" in response.headers["access-control-expose-headers"]


def test_no_other_page_is_allowed_and_by_default_none_is(server, tiny_server):
    for gateway, origin in ((server, f"{PAGE}.example.org"), (tiny_server, PAGE)):
        preflight = gateway.http.options("/v1/responses", headers={"origin": origin, **ASKING})
        assert preflight.is_client_error
        assert "access-control-allow-origin" not in preflight.headers


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json", headers={"x-api-key": "key"}).json()


def test_each_route_that_is_described_exists_and_is_listed_by_a_404(server, document):
    headers = {"x-api-key": "key"}
    listing = server.http.get("/v1/nothing", headers=headers).json()["error"]["message"]
    assert document["servers"] == [{"url": "/llm"}]
    for path, operations in document["paths"].items():
        (method,) = operations
        assert f"{method.upper()} {path}" in listing
        assert "routes are" not in server.http.request(method, path, headers=headers).text


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("/v1/chat/completions", {"messages": chat_messages(), "stop": "."}, {"top_p": 7}),
        ("/v1/completions", {"prompt": "Hi", "n": 2}, {"prompt": {}}),
        ("/v1/responses", responses_body(), {"input": [{"type": "web_search_call"}]}),
        ("/v1/messages", messages_body(), {"system": [{"type": "image"}]}),
        ("/v1/embeddings", {"input": [[1]], "dimensions": 2}, {"temperature": 0}),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}]}, {"top_n": -1}),
    ],
)
def test_the_description_takes_real_bodies_and_refuses_wrong_ones(document, path, good, bad):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    validator.validate(good)
    assert not validator.is_valid(good | bad)
