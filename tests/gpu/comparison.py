"""How a GPU kernel is compared with the reference."""

import torch

from tectum_kernels.reference import ReferenceBackend


def compare(backend, compute, tolerance=None):
    """Runs `compute(side, put)` on both back ends. `put` copies a tensor to the side's device."""
    ours, theirs = (
        compute(side, lambda tensor, side=side: tensor.to(side.device, copy=True))
        for side in (backend, ReferenceBackend(backend.dtype))
    )
    if tolerance is None:
        # A product is rounded before its activation, so the two may differ by a few steps.
        tolerance = max(2e-5, 4 * torch.finfo(backend.dtype).eps)
    torch.testing.assert_close(ours.cpu(), theirs, rtol=tolerance, atol=tolerance)
    return ours
