"""The sampler's kernels against the reference, which sorts."""

import pytest
import torch

from tectum_kernels import sampling as reference
from tectum_kernels.gpu import sampling
from tectum_kernels.sampling import IN_OUTPUT, IN_PROMPT, SamplingRow

PLAIN = SamplingRow(1, 0, 1, 0, 1, 0, 0, counts_row=-1, point=0)
ROWS = [
    PLAIN,
    PLAIN._replace(temperature=1e-6, repetition_penalty=1.05, counts_row=0),
    PLAIN._replace(temperature=1e30),
    PLAIN._replace(top_k=1),
    PLAIN._replace(top_k=3, temperature=2),
    PLAIN._replace(top_k=300, temperature=3),
    PLAIN._replace(top_k=10**6),
    PLAIN._replace(top_p=0.8),
    PLAIN._replace(top_p=1e-9),
    PLAIN._replace(top_p=0.5, temperature=4),
    PLAIN._replace(min_p=0.05),
    PLAIN._replace(top_k=20, top_p=0.9, min_p=0.001, presence_penalty=1.5, counts_row=2),
    PLAIN._replace(frequency_penalty=-0.5, repetition_penalty=2, counts_row=3),
]


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture
def vocab_size(backend, monkeypatch):
    if backend.device.type == "cuda":
        return 152064
    monkeypatch.setattr(sampling, "_CHUNK", 128)
    return 600


def sample(backend, logits, rows, counts):
    """The tokens, the largest logits and the counts afterwards."""
    tensors = logits, torch.tensor(rows, dtype=torch.float64), counts.clone()
    on_device = [x.to(backend.device) for x in tensors]
    return [x.cpu() for x in (*backend.sample(*on_device), on_device[2])]


@pytest.mark.parametrize("has_ties", [False, True])
def test_each_token_is_the_one_at_its_point(backend, vocab_size, has_ties):
    logits = 4 * torch.randn(len(ROWS), vocab_size)
    logits = logits.round() if has_ties else logits
    logits[:, 100:300] = -torch.inf
    counts = torch.randint(IN_PROMPT + 2 * IN_OUTPUT + 1, (4, vocab_size), dtype=torch.int32)
    settings = torch.tensor(ROWS, dtype=torch.float64)
    settings[:, -1] = 0.01 + 0.98 * torch.rand(len(ROWS))
    tokens, max_logits, counts_after = sample(backend, logits, settings.tolist(), counts)

    # Our sums are float32, so a point is known only to about its sixth digit.
    def exact(shift):
        moved = torch.cat([settings[:, :-1], settings[:, -1:] + shift], 1)
        return reference.sample(logits, moved, counts.clone())

    (lowest, expected_max), (highest, _) = exact(-2e-6), exact(2e-6)
    assert ((tokens == lowest) | (tokens == highest)).all(), (tokens, lowest, highest)
    torch.testing.assert_close(max_logits, expected_max)
    for row, token in zip(ROWS, tokens, strict=True):
        counts[row.counts_row, token] += IN_OUTPUT * (row.counts_row >= 0)
    assert torch.equal(counts_after, counts)


def test_the_ends_of_the_range_draw_only_allowed_tokens(backend, vocab_size):
    logits = torch.full((5, vocab_size), -torch.inf)
    logits[:, [130, 131, 400]] = torch.tensor([1.0, 2.0, 2.0])
    filtered, last = PLAIN._replace(top_k=2), 1 - 2**-53
    greedy = PLAIN._replace(temperature=1e-30)
    rows = [PLAIN, PLAIN._replace(point=last), filtered, filtered._replace(point=last), greedy]
    tokens, *_ = sample(backend, logits, rows, torch.zeros(1, vocab_size, dtype=torch.int32))
    assert tokens.tolist() == [130, 400, 131, 400, 131]


@pytest.mark.parametrize("row", [PLAIN, ROWS[7]], ids=["plain", "top_p"])
def test_an_unusable_row_shows_it_and_still_gets_a_real_token(backend, vocab_size, row):
    logits = torch.randn(4, vocab_size)
    logits[0, 500], logits[1], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    counts = torch.zeros(1, vocab_size, dtype=torch.int32)
    tokens, max_logits, _ = sample(backend, logits, [row._replace(point=0.999)] * 4, counts)
    assert str(max_logits.tolist()) == "[nan, nan, inf, -inf]"
    assert ((tokens >= 0) & (tokens < vocab_size)).all()
