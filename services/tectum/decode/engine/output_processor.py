"""Appends the runner's tokens to a request's sequences, and forks and finishes them."""

from functools import lru_cache

from tectum.decode.engine.beam_search import BeamSearch
from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import RunnerOutput
from tectum.decode.engine.scheduler import Scheduler
from tectum.protocol.sampling import ChoiceToken, Token, finish_after


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, kv: KvCacheManager) -> None:
        self._scheduler = scheduler
        self._kv = kv

    def process(
        self, request: Request, sequences: list[Sequence], outputs: list[RunnerOutput]
    ) -> list[ChoiceToken]:
        """Takes an output for each of the sequences that ran, and returns the tokens to send."""
        if request.beam_search:
            for beam, output in zip(sequences, outputs, strict=True):
                beam.candidates = output.branches
            return self._extend_beams(request, request.beam_search)
        return self._extend_choices(request, sequences, outputs)

    def process_token_id(self, request: Request, token_id: int) -> list[ChoiceToken]:
        """`Scheduler.commit` and `process` in one, for a request's only sequence and a bare id."""
        (sequence,) = request.sequences
        self._kv.commit(request, sequence, sequence.length)
        generated = len(sequence.output_token_ids) + 1
        if sequence.matcher or finish_after(token_id, generated, request.sampling):
            return self._extend_choices(request, [sequence], [RunnerOutput((Token(token_id),))])
        request.append(sequence, token_id)
        return [_unfinished(sequence.choice, token_id)]

    def _extend_choices(
        self, request: Request, sequences: list[Sequence], outputs: list[RunnerOutput]
    ) -> list[ChoiceToken]:
        if first_tokens := outputs[0].branches:
            # Parallel sampling: the prompt was prefilled once, and now forks into its choices.
            (prompt,) = request.sequences
            for choice in range(1, len(first_tokens)):
                request.sequences.append(self._kv.fork(prompt, prompt.copy(choice)))
            sequences = request.sequences
            outputs = [RunnerOutput(tokens=(token,)) for token in first_tokens]

        new_tokens, finished = [], []
        for sequence, output in zip(sequences, outputs, strict=True):
            for token in output.tokens:
                request.append(sequence, token.id)
                finish = finish_after(token.id, len(sequence.output_token_ids), request.sampling)
                new_tokens.append(ChoiceToken(sequence.choice, token, finish))
                if finish:
                    finished.append(sequence)
                    break
                if sequence.matcher:
                    sequence.matcher.accept(token.id)
        # Only now, because the scheduler looks at the others to see what the request does next.
        for sequence in finished:
            self._kv.finish(request, sequence)
            self._scheduler.finish_sequence(request, sequence)
        return new_tokens

    def _extend_beams(self, request: Request, search: BeamSearch) -> list[ChoiceToken]:
        """Any beam may still lose, so nothing is sent until the search has ended."""
        parents = request.sequences
        if not all(beam.candidates for beam in parents):
            return []  # The step had room for only some of the beams.
        survivors = search.advance([beam.candidates for beam in parents])
        request.sequences = []
        for index, token in survivors:
            beam = self._kv.fork(parents[index], parents[index].copy(choice=0))
            request.append(beam, token.id)
            request.sequences.append(beam)
        self._kv.free(request, parents)
        return [] if survivors else search.results()


@lru_cache(maxsize=2**16)  # Finding one takes a tenth of the time that making it does.
def _unfinished(choice: int, token_id: int) -> ChoiceToken:
    return ChoiceToken(choice, Token(token_id), None)
