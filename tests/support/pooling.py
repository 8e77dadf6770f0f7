"""Embeddings from a server, and the hidden states of transformers to compare them with."""

import secrets

import numpy as np
import torch

TOLERANCE = 1e-4


def embed(server, **fields):
    """They share no cache with earlier ones, unless a `cache_salt` is given."""
    response = server.http.post("/v1/embeddings", json={"cache_salt": secrets.token_hex()} | fields)
    assert response.status_code == 200, response.text
    return [entry["embedding"] for entry in response.json()["data"]]


def hidden_states(model, inputs):
    """After the final norm, for each token."""
    with torch.no_grad():
        return model.model(**inputs).last_hidden_state[0]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


def assert_is_last_hidden_state(server, model, inputs, **fields):
    last = hidden_states(model, inputs)[-1]
    assert_close(embed(server, **fields)[0], last / last.norm())
    assert_close(embed(server, **fields, normalize=False)[0], last)
