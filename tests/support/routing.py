"""Makes several runs of one prompt use the same experts, so that only their arithmetic differs."""

import contextlib
from unittest import mock

from tectum_kernels import Routing


@contextlib.contextmanager
def routed_alike(leader, follower, backend):
    """Run transformers' model `leader` first. Its choices then bind one pass of transformers'
    `follower` and one of our `backend`, each of which still weighs the experts itself."""
    for_follower, for_backend = [], []

    def note(_module, _inputs, output):
        for_follower.append(output[2])
        for_backend.append(output[2])

    def follow(module, _inputs, output):
        logits, expert_ids = output[0], for_follower.pop(0)
        if hasattr(module, "per_expert_scale"):  # Gemma's router gives probabilities.
            weights = _weights(logits.log(), expert_ids) * module.per_expert_scale[expert_ids]
            return logits, weights, expert_ids
        return logits, _weights(logits, expert_ids).to(logits.dtype), expert_ids

    def route(logits, top_k, *, renormalize):
        assert renormalize
        expert_ids = for_backend.pop(0)
        return Routing(expert_ids.int(), _weights(logits, expert_ids))

    with contextlib.ExitStack() as stack:
        for model, hook in [(leader, note), (follower, follow)]:
            for name, module in model.named_modules():
                if name.endswith((".mlp.gate", ".router")):
                    stack.enter_context(module.register_forward_hook(hook))
        stack.enter_context(mock.patch.object(backend, "route", route))
        yield
    assert for_follower == for_backend == []


def _weights(logits, expert_ids):
    return logits.float().gather(1, expert_ids).softmax(1)
