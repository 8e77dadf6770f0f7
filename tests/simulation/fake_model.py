"""A model whose every token depends on every KV slot that it reads, in order.

A slot holds a hash of its row's token, position, embedding and adapter, and of all the slots that
the row attended to. So a wrong, stale or unwritten block shows as a wrong token.
"""

from zlib import crc32

from tectum.decode.engine.beam_search import BeamSearch
from tectum.decode.engine.block_tables import CopyKind
from tectum.protocol.plan import OPEN_END, CrossSpan
from tectum.protocol.sampling import ChoiceToken, Token, finish_after

VOCABULARY = 12
MEDIA_TOKEN = VOCABULARY
# A request with one of these in its prompt makes the forward pass, or its own sampling, raise.
BREAKS_FORWARD, BREAKS_SAMPLING = 101, 102


def embedding_of(key):
    return b"embedding of " + key


class FakeMatcher:
    def __init__(self, accepted=()):
        self.accepted = list(accepted)

    def accept(self, token_id):
        self.accepted.append(token_id)

    def copy(self):
        return FakeMatcher(self.accepted)


class FakeScores:
    def __init__(self, state, broken=False):
        self.state, self.broken = state, broken

    def shaped(self, sampling, prompt, generated, matcher):
        assert matcher.accepted == generated, "a grammar is out of step with its sequence"
        return self

    def draw(self, sampling, choice, position):
        if self.broken:
            raise FloatingPointError("poisoned logits")
        return self._token(hash((self.state, sampling.seed, choice, position)) % VOCABULARY)

    def best(self, sampling, count):
        if self.broken:
            raise FloatingPointError("poisoned logits")
        return sorted(map(self._token, range(VOCABULARY)), key=lambda token: -token.logprob)[:count]

    def _token(self, token_id):
        return Token(token_id, -(hash((self.state, token_id)) % 2**40) / 2**38)


def fold(state, slots):
    for slot in slots:
        state = hash((state, slot))
    return state


def input_rows(token_ids, positions, start, media):
    """What goes into the model for the rows from `start` on."""
    rows = [hash(row) for row in zip(token_ids, *positions, strict=True)]
    for span, embedding in media:
        for row in range(max(span.start, start), min(span.end, start + len(rows))):
            rows[row - start] = hash((rows[row - start], crc32(embedding), row - span.start))
    return rows


def cross_spans(*units):
    return tuple(CrossSpan(0, OPEN_END, unit.rows, unit) for unit in units)


def cross_rows(plan, unit, embedding, limits):
    padded = -(-unit.rows // (limits.block_size * limits.cross_packing)) * limits.block_size
    return [hash((crc32(embedding + plan.adapter.encode()), row)) for row in range(padded)]


class FakeRunner:
    def __init__(self, limits):
        self.limits, self.block_size = limits, limits.block_size
        self.memory, self.swap = {}, {}

    def move(self, move):
        source = self.swap if move.route is CopyKind.SWAP_IN else self.memory
        target = self.swap if move.route is CopyKind.SWAP_OUT else self.memory
        copies = [list(self._block(source, block)) for block in move.sources]
        target.update(zip(move.targets, copies, strict=True))

    def forward(self, chunks):
        scores = []
        for chunk in chunks:
            if chunk.sequence is chunk.request.cross:
                ((span, embedding),) = chunk.media
                rows = cross_rows(chunk.request.plan, span.unit, embedding, self.limits)
                for row, value in enumerate(rows, start=chunk.end - len(rows)):
                    if row >= chunk.start:
                        self._write(chunk.sequence, row, value)
            else:
                self._compute(chunk)
                chunk.prompt_scores = [*map(Token, chunk.rows_to_score)]
        # Read only after every write, as a layer does, so that a clobbered slot is seen.
        for chunk in chunks:
            if chunk.samples:
                broken = BREAKS_SAMPLING in chunk.request.plan.token_ids.tolist()
                scores.append(FakeScores(self._attend(chunk, chunk.end), broken))
        return scores

    def _compute(self, chunk):
        request = chunk.request
        token_ids = request.token_ids(chunk.sequence, chunk.start, chunk.end).tolist()
        if BREAKS_FORWARD in token_ids:
            raise RuntimeError("poisoned prompt")
        positions = request.positions(chunk.start, chunk.end).tolist()
        state = self._attend(chunk, chunk.start)
        rows = input_rows(token_ids, positions, chunk.start, chunk.media)
        for row, value in enumerate(rows, start=chunk.start):
            slot = hash((value, state))
            self._write(chunk.sequence, row, slot)
            state = hash((state, slot))

    def _attend(self, chunk, end):
        request = chunk.request
        cross = self._read(request.cross, request.cross.length)
        return fold(crc32(request.plan.adapter.encode()), cross + self._read(chunk.sequence, end))

    def _read(self, table, end):
        return [slot for block in table.block_table for slot in self._block(self.memory, block)][
            :end
        ]

    def _write(self, table, row, value):
        index, offset = divmod(row, self.block_size)
        self._block(self.memory, table.block_table[index])[offset] = value

    def _block(self, store, block):
        return store.get(block) or store.setdefault(block, [0] * self.block_size)


def answer_alone(plan, sampling, limits):
    """Each choice's tokens, worked out with no blocks, no cache and no scheduler."""

    def extend(state, rows):
        for value in rows:
            state = hash((state, hash((value, state))))
        return state

    def after(state, token, index):
        position = [[int(plan.positions.max()) + 1 + index]] * len(plan.positions)
        return extend(state, input_rows([token.id], position, 0, ()))

    state = crc32(plan.adapter.encode())
    for unit in plan.cross_units:
        state = fold(state, cross_rows(plan, unit, embedding_of(unit.key), limits))
    media = [(span, embedding_of(span.unit.key)) for span in plan.spans]
    prompt = extend(state, input_rows(plan.token_ids.tolist(), plan.positions.tolist(), 0, media))

    tokens = []
    if sampling.use_beam_search:
        search, states = BeamSearch(sampling), [prompt]
        for index in range(sampling.max_tokens):
            count = search.candidates_per_beam
            survivors = search.advance([FakeScores(s).best(sampling, count) for s in states])
            if not (states := [after(states[i], token, index) for i, token in survivors]):
                break
        return by_choice(search.results())
    for choice in range(sampling.n):
        state = prompt
        for index in range(sampling.max_tokens):
            token = FakeScores(state).draw(sampling, choice, len(plan.token_ids) + index)
            tokens.append(ChoiceToken(choice, token, finish_after(token.id, index + 1, sampling)))
            if tokens[-1].finish:
                break
            state = after(state, token, index)
    return by_choice(tokens)


def by_choice(tokens):
    choices = {}
    for token in tokens:
        choices.setdefault(token.choice, []).append(token)
    return choices
