"""Drafts for tiny models, whose random answers repeat nothing."""

from tectum.decode.engine.config import SpeculativeConfig
from tectum.decode.engine.ngrams import NgramProposer
from tectum.decode.engine.speculator import Speculator

EAGER_TO_DRAFT = SpeculativeConfig(5, prompt_lookup_min=1, prompt_lookup_max=3, max_step_rows=64)


def draft_from(monkeypatch, jobs, wrong_every=7):
    """Guess the tokens that these jobs have just given, but for a wrong one now and then."""
    answers = {}
    for job in jobs:
        for chosen in job.tokens:
            answers.setdefault((id(job.sampling), chosen.choice), []).append(chosen.token.id)
    to_come = []

    def propose(self, request, sequence, *rest, propose=Speculator._propose):
        answer = answers[id(request.sampling), sequence.choice]
        guesses = [i ^ (n % wrong_every == wrong_every - 1) for n, i in enumerate(answer)]
        to_come[:] = guesses[len(sequence.output_token_ids) :]
        return propose(self, request, sequence, *rest)

    def guess(self, draft, caution):
        return to_come[len(draft)] if len(draft) < len(to_come) else None

    monkeypatch.setattr(Speculator, "_propose", propose)
    monkeypatch.setattr(NgramProposer, "guess", guess)


def were_accepted_and_rejected(engine):
    return 0 < engine.speculated["accepted_tokens"] < engine.speculated["draft_tokens"]
