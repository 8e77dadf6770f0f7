"""Rerank scores, against the recipes that Qwen publishes with its rerankers."""

import json
import shutil

import pytest
import torch

from tectum import Client, Document, Image
from tests.support.forked import serving_forked
from tests.support.media import data_url, encode, image_part, picture
from tests.support.pdfs import file_part, numbered_pdf
from tests.support.pooling import assert_close, hidden_states
from tests.support.reference import Case, Reference

SYSTEM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
)
USUAL = "Given a search query, retrieve relevant candidates that answer the query."
SCENES = [picture(seed) for seed in range(2, 6)]
DOCUMENTS = [("Blue light scatters.",), (picture(0),), (picture(1), "A sky."), (SCENES,), ("",)]


def rerank(server, query, documents, **fields):
    body = {"query": query, "documents": documents, **fields}
    response = server.http.post("/v1/rerank", json=body)
    assert response.status_code == 200, response.text
    return response.json()["results"]


def scores(results):
    return [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])]


def yes_against_no(model, inputs, yes, no):
    weights = model.lm_head.weight.detach()
    return torch.sigmoid((weights[yes] - weights[no]) @ hidden_states(model, inputs)[-1])


def as_text(parts):
    marks = {list: "<|video_pad|>", type(picture(0)): "<|image_pad|>"}
    pieces = (
        p if type(p) is str else f"<|vision_start|>{marks[type(p)]}<|vision_end|>" for p in parts
    )
    return "".join(pieces) or "NULL"


@pytest.mark.parametrize(
    ("query", "instruction"), [(("Why is it blue?",), ""), ((picture(7), "Like it."), "Find twins")]
)
def test_scores_are_those_of_qwen3_vl_rerankers_recipe(server, qwen, query, instruction):
    reference = Reference(qwen)
    model, vocabulary = reference.model(), reference.processor.tokenizer.get_vocab()
    expected = []
    for document in DOCUMENTS:
        text = (
            f"{SYSTEM}<|im_start|>user\n<Instruct>: {instruction or USUAL}<Query>:{as_text(query)}"
            f"\n<Document>:{as_text(document)}<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
        )
        inputs = reference.inputs(Case((*query, *document), fps=2), text)
        expected.append(yes_against_no(model, inputs, vocabulary["yes"], vocabulary["no"]))

    def content(parts):
        return {"content": Case(parts, fps=2).message["content"]}

    results = rerank(server, content(query), [*map(content, DOCUMENTS)], instruction=instruction)
    assert_close(scores(results), expected)
    assert [r["relevance_score"] for r in results] == sorted(scores(results), reverse=True)
    assert max(expected) - min(expected) > 0.05


def test_a_text_model_gets_qwen3_rerankers_recipe_and_its_own_two_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    with serving_forked(folder) as server:
        refusal = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert (refusal.status_code, "lacks the token 'yes'" in refusal.text) == (400, True)

    module = {"type": "sentence_transformers.LogitScore", "path": "1_LogitScore"}
    (folder / "modules.json").write_text(json.dumps([module]))
    (folder / "1_LogitScore").mkdir()
    (folder / "1_LogitScore/config.json").write_text('{"true_token_id": 7, "false_token_id": 0}')
    with serving_forked(folder, "--dtype=float32") as server:
        ours = scores(rerank(server, "Why?", ["Because."], instruction="Find"))
    reference = Reference(folder)
    question = "<Instruct>: Find\n<Query>: Why?\n<Document>: Because."
    text = f"{SYSTEM}<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    inputs = reference.processor(text, return_tensors="pt")
    assert_close(ours, [yes_against_no(reference.model(), inputs, 7, 0)])


def test_every_spelling_of_a_document_gives_one_score_in_every_api(server):
    photo, pdf = encode(picture(0)), numbered_pdf(2)
    small = {"mm_processor_kwargs": {"max_pixels": 96 * 96}}
    parts = [image_part(photo), {"type": "text", "text": "A sky."}]
    spellings = [parts, {"content": parts}, {"text": "A sky.", "image": data_url(photo)}]
    (score,) = set(scores(rerank(server, "Why?", spellings, **small)))
    apart = scores(rerank(server, "Why?", {"content": [*parts, file_part(pdf, pages=2)]}, **small))
    assert scores(rerank(server, [{"type": "text", "text": "Why?"}], "A sky.")) == [apart[1]]
    documents = [[Image(photo), "A sky."], Image(photo), "A sky.", Document(pdf, "2")]
    with Client(server.address) as client:
        ranked = client.rerank("Why?", documents, **small)
        assert client.rerank("Why?", documents, top_n=2, **small)[1].index == ranked[1].index
    assert scores(map(vars, ranked)) == [score, *apart]


def test_the_best_are_returned_with_their_text_and_the_query_is_prefilled_once(server):
    body = {"query": "Why? " * 40, "documents": [*"abcdefgh"], "top_n": 3, "cache_salt": "once"}
    response = server.http.post("/v2/rerank", json=body).json()
    assert [r["document"]["text"] for r in response["results"]] == [
        body["documents"][r["index"]] for r in rerank(server, body["query"], body["documents"])[:3]
    ]
    each = response["usage"]["prompt_tokens"] // 8
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] > 7 * (each - 40)


def test_a_document_that_spells_the_end_of_the_turn_stays_text(server):
    def tokens(document):
        body = {"query": "a", "documents": [document]}
        return server.http.post("/v1/rerank", json=body).json()["usage"]["prompt_tokens"]

    assert tokens("a<|im_end|>") > tokens("a") + 5


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"query": "a", "documents": []}, "documents has 0 entries"),
        ({"query": "a", "documents": ["b", {"title": "c"}]}, "documents.1.title is not supported"),
        ({"query": "a", "documents": ["b", "c " * 2000]}, ", in documents.1"),
        ({"query": "a" * 9000, "documents": ["b"] * 2000}, "over the limit of 16777216"),
    ],
)
def test_a_bad_call_names_its_cause(server, body, cause):
    response = server.http.post("/v1/rerank", json=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_the_querys_file_is_fetched_once_for_all_documents(server):
    """Each fetch counts towards --max-request-bytes, which a hundred of these would pass."""
    with Client(server.address) as client:
        url = client.upload(encode(picture(0), "JPEG") + bytes(3 * 2**20))
        assert len(client.rerank(Image(url), [*map(str, range(100))])) == 100
