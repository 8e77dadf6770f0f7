"""A model whose every token depends on every KV slot that it reads, in order.

A slot holds a hash of its row's token, position, embedding and adapter, and of all the slots that
the row attended to. So a wrong, stale or unwritten block shows as a wrong token.

If the limits give it one, it also has a recurrent layer, whose state is a hash of every row so far.
Tokens depend on that too, so a state that is stale, torn or advanced twice shows in the same way.
Or it has sliding layers, whose slots are hashes of the window before them, and it may attend both
ways: a row of a unit then depends on all of that unit's rows that are in the same chunk.

At temperature 0 it mostly goes round a few tokens, so that drafts are often right and often wrong.
"""

from dataclasses import replace
from zlib import crc32

import numpy as np

from tectum.decode.engine.beam_search import BeamSearch
from tectum.decode.engine.runner_api import (
    NO_CONTINUATIONS,
    CopyKind,
    CrossKeysInput,
    RunnerOutput,
    SamplingState,
    StateTables,
    StepOutput,
)
from tectum.protocol.plan import OPEN_END, CrossSpan
from tectum.protocol.sampling import ChoiceToken, Token, finish_after
from tectum.runtime.arithmetic import ceil_div

VOCABULARY = 12
MEDIA_TOKEN = VOCABULARY
# A request with one of these in its prompt makes the forward pass, or its own sampling, raise.
BREAKS_FORWARD, BREAKS_SAMPLING = 101, 102


def embedding_of(key):
    return b"embedding of " + key


class FakeMatcher:
    """Which tokens it forbids depends on all that it has accepted, so it must be kept in step."""

    def __init__(self, accepted=()):
        self.accepted = list(accepted)

    def allowed_tokens(self):
        number = hash(tuple(self.accepted))
        if len(self.accepted) % 5 > 2:  # It forces a token.
            return np.arange(VOCABULARY) == number % VOCABULARY
        return np.arange(VOCABULARY) % 3 != number % 3

    def accept(self, token_id):
        self.accepted.append(token_id)

    def copy(self):
        return FakeMatcher(self.accepted)


def token_after(hidden, token_id):
    return Token(token_id, -(hash((hidden, token_id)) % 2**40) / 2**38)


def draw(hidden, state, choice):
    allowed = range(VOCABULARY)
    if state.grammar_mask is not None:
        allowed = np.flatnonzero(state.grammar_mask).tolist()
    number = hash((hidden, state.sampling.seed, choice, state.position, state.output_token_ids))
    if state.sampling.temperature == 0 and number // VOCABULARY % 6:
        number = 1 + state.position % 3
    token = token_after(hidden, allowed[number % len(allowed)])
    # A logprob shows a wrong slot far more surely than an id does, and a bare id takes the engine's
    # short cut. So both are drawn.
    return token if state.position % 2 else Token(token.id)


def ranked(hidden):
    tokens = [token_after(hidden, token_id) for token_id in range(VOCABULARY)]
    return sorted(tokens, key=lambda token: -token.logprob)


def beam_candidates(hidden, state):
    """Only those that a runner must give. `answer_alone` searches with every token."""
    tokens, width = ranked(hidden), state.num_branches
    going_on = [token for token in tokens if token.id not in state.sampling.stop_token_ids]
    return tuple(token for token in tokens if token in tokens[:width] + going_on[:width])


def sample(hidden, state):
    if BREAKS_SAMPLING in state.prompt_token_ids.tolist():
        return RunnerOutput(error=FloatingPointError("poisoned logits"))
    if state.sampling.use_beam_search:
        return RunnerOutput(branches=beam_candidates(hidden, state))
    if state.num_branches:
        choices = range(state.num_branches)
        return RunnerOutput(branches=tuple(draw(hidden, state, choice) for choice in choices))
    return RunnerOutput(tokens=(draw(hidden, state, state.choice),))


def fold(state, slots):
    for slot in slots:
        state = hash((state, slot))
    return state


def input_rows(token_ids, positions, start, media, bidirectional=False):
    """What goes into the model for the rows from `start` on."""
    rows = [hash(row) for row in zip(token_ids, *positions, strict=True)]
    for span, embedding in media:
        present = range(max(span.start, start), min(span.end, start + len(rows)))
        seen = tuple(rows[row - start] for row in present) if bidirectional else ()
        for row in present:
            rows[row - start] = hash((rows[row - start], crc32(embedding), row - span.start, seen))
    return rows


def slide(window, value, size):
    """The last `size` slots, after one more row."""
    earlier = window[max(0, len(window) + 1 - size) :]
    return (*earlier, hash((value, earlier)))


def cross_spans(*units):
    return tuple(CrossSpan(0, OPEN_END, unit.rows, unit) for unit in units)


def cross_rows(adapter, unit, embedding, limits):
    padded = ceil_div(unit.rows, limits.block_size * limits.cross_packing) * limits.block_size
    return [hash((crc32(embedding + adapter.encode()), row)) for row in range(padded)]


class FakeRunner:
    def __init__(self, limits):
        self.limits, self.block_size = limits, limits.block_size
        self.memory, self.swap = {}, {}
        self._last_step = []

    def copy_blocks(self, copy):
        source = self.swap if copy.kind is CopyKind.SWAP_IN else self.memory
        target = self.swap if copy.kind is CopyKind.SWAP_OUT else self.memory
        contents = [list(self._block(source, block)) for block in copy.sources]
        target.update(zip(copy.targets, contents, strict=True))

    def execute_model(self, inputs, continuations=NO_CONTINUATIONS):
        count = len(continuations.places)
        inputs = [*(self._continued(continuations, index) for index in range(count)), *inputs]
        self._last_step = []
        accepted = {}
        for index, draft in continuations.drafts.items():
            assert len(inputs) == count, "a draft beside an input"
            inputs[index], accepted[index] = self._verify(inputs[index], draft)
        outputs = self._run(inputs)
        self._last_step = list(zip(inputs, outputs, strict=True))
        token_ids = [output.tokens[0].id if output.tokens else 0 for output in outputs[:count]]
        details = {
            index: output
            for index, output in enumerate(outputs[:count])
            if output.error or output.tokens[0] != Token(token_ids[index])
        }
        return StepOutput(outputs[count:], token_ids, details, accepted)

    def _verify(self, row, draft):
        """The input with the draft's right tokens, and those. Wrong ones stay in their slots."""
        blocks = {r // self.block_size: block for r, block in enumerate(draft.blocks, row.end)}
        block_table = tuple((dict(enumerate(row.block_table)) | blocks).values())

        def with_first(count):
            state, token_ids = row.sample, draft.token_ids[:count]
            so_far = (*state.output_token_ids, *token_ids) * state.sampling.has_penalties
            masks = (state.grammar_mask, *(draft.grammar_masks or [None] * count))
            return replace(
                row,
                token_ids=row.token_ids + token_ids,
                positions=tuple(
                    tuple(range(first, first + count + 1)) for (first,) in row.positions
                ),
                block_table=block_table,
                sample=replace(
                    state,
                    position=state.position + count,
                    output_token_ids=so_far,
                    grammar_mask=masks[count],
                ),
            )

        self._forward(with_first(len(draft.token_ids)))
        accepted = ()
        for token_id in draft.token_ids:
            self._forward(so_far := with_first(len(accepted)))
            (token,) = self._output(so_far).tokens
            if token.id != token_id:
                break
            accepted += (token,)
        return with_first(len(accepted)), accepted

    def _continued(self, continuations, index):
        """The whole input, from nothing but what a real runner has."""
        last, output = self._last_step[continuations.places[index]]
        assert last.can_continue
        state, token_id = last.sample, output.tokens[0].id
        return replace(
            last,
            start=last.end,
            token_ids=(token_id,),
            positions=tuple((axis[-1] + 1,) for axis in last.positions),
            block_table=(
                *last.block_table[: last.end // self.block_size],
                continuations.blocks[index],
            ),
            state=last.state and StateTables(last.state.target, last.state.source, True),
            window=continuations.windows.get(index, last.window),
            sample=replace(
                state,
                position=state.position + 1,
                output_token_ids=(*state.output_token_ids, token_id) * state.sampling.has_penalties,
                grammar_mask=continuations.grammar_masks.get(index),
            ),
        )

    def _run(self, inputs):
        for item in inputs:
            if isinstance(item, CrossKeysInput):
                self._write_cross_keys(item)
            else:
                self._forward(item)
        # Read only after every write, as a layer does, so that a clobbered slot is seen.
        outputs = [self._output(item) for item in inputs]
        for item in inputs:
            if (
                not isinstance(item, CrossKeysInput)
                and item.state
                and item.state.may_overwrite_source
            ):
                self._write_state(item.state.source, 1)  # As running ahead does.
        return outputs

    def _write_cross_keys(self, keys):
        rows = cross_rows(keys.adapter, keys.unit, keys.embedding, self.limits)
        for row, value in enumerate(rows):
            self._write(keys.block_table, row, value)

    def _forward(self, sequence):
        if BREAKS_FORWARD in sequence.token_ids:
            raise RuntimeError("poisoned prompt")
        hidden = self._attend(sequence, sequence.start)
        rows = input_rows(
            sequence.token_ids,
            sequence.positions,
            sequence.start,
            sequence.embeddings,
            self.limits.bidirectional_spans,
        )
        for row, value in enumerate(rows, start=sequence.start):
            slot = hash((value, hidden))
            self._write(sequence.block_table, row, slot)
            hidden = hash((hidden, slot))
        if state := sequence.state:
            self._write_state(state.target, fold(self._read_state(state.source), rows))
        if sequence.window:
            size = self.limits.sliding_window
            window = self._read_window(sequence.window, sequence.start + 1 - size, sequence.start)
            for row, value in enumerate(rows, start=sequence.start):
                window = slide(window, value, size)
                for table, blocks in enumerate(self._window_tables(sequence.window)):
                    self._write(blocks, row, window[-1] + table)

    def _window_tables(self, window):
        """Each begins at row 0, with a block that nothing else uses for those that were freed."""
        count = self.limits.sliding_blocks
        return [(None,) * window.start + window.blocks[table::count] for table in range(count)]

    def _read_window(self, window, start, end):
        tables = [self._read(blocks)[max(0, start) : end] for blocks in self._window_tables(window)]
        parts = zip(*tables, strict=True)
        slots = [{slot - table for table, slot in enumerate(row)} for row in parts]
        return tuple(row.pop() if len(row) == 1 else fold(0, row) for row in slots)

    def _write_state(self, block_table, state):
        for row in range(len(block_table) * self.block_size):
            self._write(block_table, row, state + row)

    def _read_state(self, block_table):
        slots = self._read(block_table)
        states = {slot - row for row, slot in enumerate(slots)} or {0}
        return states.pop() if len(states) == 1 else fold(0, slots)

    def _output(self, item):
        if isinstance(item, CrossKeysInput):
            return RunnerOutput()
        output = RunnerOutput()
        if item.sample:
            state = self._read_state(item.state.target) if item.state else 0
            if item.window:
                state = self._read_window(
                    item.window, item.end - self.limits.sliding_window, item.end
                )
            output = sample(hash((self._attend(item, item.end), state)), item.sample)
        if wanted := item.prompt_logprobs:
            rows = enumerate(wanted.next_token_ids, start=wanted.start)
            logprobs = tuple(Token(token_id, logprob=-row) for row, token_id in rows)
            output = replace(output, prompt_logprobs=logprobs)
        if pooling := item.pooling:
            rows = [[self._attend(item, row + 1) % 1000, row] for row in pooling.rows]
            output = replace(output, pooling_rows=np.array(rows, np.float32))
        return output

    def _attend(self, sequence, end):
        slots = [slot for keys in sequence.cross_keys for slot in self._read(keys.block_table)]
        slots += self._read(sequence.block_table)[:end]
        return fold(crc32(sequence.adapter.encode()), slots)

    def _read(self, block_table):
        return [slot for block in block_table for slot in self._block(self.memory, block)]

    def _write(self, block_table, row, value):
        index, offset = divmod(row, self.block_size)
        self._block(self.memory, block_table[index])[offset] = value

    def _block(self, store, block):
        return store.get(block) or store.setdefault(block, [0] * self.block_size)


def prompt_logprobs_alone(plan):
    return [Token(token_id, -row) for row, token_id in enumerate(plan.token_ids[1:].tolist())]


def answer_alone(plan, sampling, limits):
    """Each choice's tokens, worked out with no blocks, no cache and no scheduler."""

    def extend(state, rows):
        attended, kept = state
        for value in rows:
            attended = hash((attended, hash((value, attended))))
            if limits.sliding_window:
                kept = slide(kept or (), value, limits.sliding_window)
        return attended, fold(kept, rows) if limits.state_blocks else kept

    def after(state, token, index):
        position = [[int(plan.positions.max()) + 1 + index]] * len(plan.positions)
        return extend(state, input_rows([token.id], position, 0, ()))

    state = crc32(plan.adapter.encode())
    for unit in plan.cross_units:
        state = fold(state, cross_rows(plan.adapter, unit, embedding_of(unit.key), limits))
    media = [(span, embedding_of(span.unit.key)) for span in plan.spans]
    token_ids, positions = plan.token_ids.tolist(), plan.positions.tolist()
    rows = input_rows(token_ids, positions, 0, media, limits.bidirectional_spans)
    prompt = extend((state, 0), rows)

    tokens = []
    if sampling.use_beam_search:
        search, states = BeamSearch(sampling), [prompt]
        for index in range(sampling.max_tokens):
            survivors = search.advance([ranked(hash(state)) for state in states])
            if not (states := [after(states[i], token, index) for i, token in survivors]):
                break
        return by_choice(search.results())
    for choice in range(sampling.n):
        state, so_far = prompt, []
        for index in range(sampling.max_tokens):
            sampling_state = SamplingState(
                sampling,
                choice,
                position=len(plan.token_ids) + index,
                prompt_token_ids=plan.token_ids,
                output_token_ids=tuple(so_far) if sampling.repetition_penalty != 1 else (),
                grammar_mask=FakeMatcher(so_far).allowed_tokens() if sampling.grammar else None,
            )
            token = draw(hash(state), sampling_state, choice)
            so_far.append(token.id)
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
