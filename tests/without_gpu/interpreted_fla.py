"""Our calls to the real flash-linear-attention, with its kernels under Triton's interpreter."""

from functools import partial

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from tectum_kernels.gpu import GpuBackend, delta_rule
from tectum_kernels.gpu.flash_linear import installed_flash_linear
from tests.gpu.comparison import compare
from tests.gpu.test_recurrent import conversation, run_steps
from tests.kernels.layers import DeltaRule


def main():
    from fla.ops.common import chunk_delta_h

    # Tuning needs a GPU's clock, so each kernel gets its first configuration.
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    # The compiler makes a loop's counter a tensor, and the library relies on that.
    chunk_delta_h.range = lambda count: (tl.full([], i, tl.int32) for i in range(count))
    delta_rule._BLOCK_V = 128

    torch.manual_seed(0)
    backend = GpuBackend(torch.float16, torch.device("cpu"), None, installed_flash_linear())
    run_steps(partial(compare, backend), backend.dtype, DeltaRule(1, 2, 128, 32), conversation(150))
    print(backend.name)


if __name__ == "__main__":
    main()
