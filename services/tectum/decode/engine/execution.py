"""Gives a step's work to the runner: as continuations where it can, and in halves if it fails."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count

from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import (
    NO_CONTINUATIONS,
    DraftRows,
    Runner,
    RunnerInput,
    RunnerOutput,
    SequenceInput,
)
from tectum.decode.engine.step import Work
from tectum.decode.engine.step_inputs import continuations_of, runner_input
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.sampling import Token

Failures = list[tuple[Request, Exception]]
_Inputs = dict[Request, list[RunnerInput]]


@dataclass(slots=True)
class Results:
    # The usual case, which is kept cheap: a request whose only work gave only a token's id.
    token_ids: dict[Request, int] = field(default_factory=dict)
    outputs: dict[Request, list[RunnerOutput]] = field(default_factory=dict)  # One for each chunk.
    accepted: dict[Sequence, tuple[Token, ...]] = field(default_factory=dict)  # Of their drafts.


class StepExecution:
    def __init__(self, runner: Runner, limits: DecodeLimits) -> None:
        self._runner = runner
        self._limits = limits
        # Where in the last step each sequence was, if the runner can continue it.
        self._places: dict[Sequence | None, int] = {}

    def continues_all(self, work: dict[Request, Work]) -> bool:
        """Whether the runner would get only continuations, as it must if any is to have a draft."""
        return all(chunk.sequence in self._places for chunks in work.values() for chunk in chunks)

    def run(
        self, work: dict[Request, Work], drafts: Mapping[Sequence, DraftRows], failures: Failures
    ) -> Results:
        """A request is in the results, or else has been added to the failures."""
        places, self._places = self._places, {}
        if not work:
            return Results()
        try:
            return self._run_together(work, places, drafts, failures)
        except Exception as error:
            if len(work) == 1 and not drafts:  # No request fails for the sake of a draft.
                (request,) = work
                failures.append((request, error))
                return Results()
        # The halves run outside the handler, whose traceback holds the failed batch's tensors.
        failed = {request for request, _ in failures}
        pairs = [pair for pair in work.items() if pair[0] not in failed]
        outputs: dict[Request, list[RunnerOutput]] = {}
        for half in (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]):
            outputs |= self.run(dict(half), {}, failures).outputs
            self._places = {}
        return Results(outputs=outputs)

    def _run_together(
        self,
        work: dict[Request, Work],
        places: dict[Sequence | None, int],
        drafts: Mapping[Sequence, DraftRows],
        failures: Failures,
    ) -> Results:
        single, several, inputs = _sorted_out(work, places, failures)
        sequences = [request.sequences[0] for request in single]
        sequences += [chunk.sequence for r in several for chunk in work[r] if chunk.sequence]
        batch = [item for items in inputs.values() for item in items]
        if not sequences and not batch:
            return Results()
        continuations = NO_CONTINUATIONS
        if sequences:
            continuations = continuations_of(sequences, places, drafts, self._limits)
        output = self._runner.execute_model(batch, continuations)

        self._places = dict(zip(sequences, count()))
        chunks = (chunk for request in inputs for chunk in work[request])
        for place, chunk, item in zip(count(len(sequences)), chunks, batch):
            if isinstance(item, SequenceInput) and item.can_continue:
                self._places[chunk.sequence] = place

        results = Results(dict(zip(single, output.token_ids, strict=False)))
        results.accepted = {sequences[index]: tokens for index, tokens in output.accepted.items()}
        for index in output.details:
            if index < len(single):
                del results.token_ids[single[index]]
                results.outputs[single[index]] = [output.details[index]]
        rest = iter(
            [*map(output.of_continuation, range(len(single), len(sequences))), *output.outputs]
        )
        for request in (*several, *inputs):
            results.outputs[request] = [next(rest) for _ in work[request]]
        return results


def _sorted_out(
    work: dict[Request, Work], places: dict[Sequence | None, int], failures: Failures
) -> tuple[list[Request], list[Request], _Inputs]:
    """Requests that continue their one sequence, those that continue several, and all others."""
    single, several, inputs = [], [], {}
    for request, chunks in work.items():
        if len(request.sequences) == 1 and chunks[0].sequence in places:
            single.append(request)
        elif all(chunk.sequence in places for chunk in chunks):
            several.append(request)
        else:
            try:
                inputs[request] = [runner_input(request, chunk) for chunk in chunks]
            except Exception as error:
                failures.append((request, error))
    return single, several, inputs
