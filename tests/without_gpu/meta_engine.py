"""The real engine and runner on torch's meta device, where every sampled token is 0."""

import torch

from tectum.decode.engine.events import Need
from tectum_kernels import Transfers
from tectum_kernels.gpu import GpuBackend
from tests.support.offline import Offline

META = torch.device("meta")


class _Zeros(Transfers):
    def download(self, tensor):
        return lambda: torch.zeros(tensor.shape, dtype=tensor.dtype)


class MetaEngine(Offline):
    """Its tower runs only if a test calls it."""

    def __init__(self, model, adapters=None):
        backend = GpuBackend(torch.bfloat16, META)
        backend.transfers = _Zeros(META)
        super().__init__(model, backend, adapters=adapters)
        self._nbytes = {}

    def plan(self, job):
        plan = super().plan(job)
        self._nbytes |= {unit.key: unit.nbytes for unit in plan.units}
        return plan

    def _handle(self, event, live):
        if isinstance(event, Need):
            self.engine.deliver(event.ticket, bytearray(self._nbytes[event.key]))
        else:
            super()._handle(event, live)
