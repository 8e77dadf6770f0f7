import torch

from tectum_kernels import cpu


def test_the_default_build_is_as_wide_as_the_processor():
    """torch reads the processor's features on its own."""
    widest = {"AVX512": {"avx512_bf16", "avx512"}, "AVX2": {"avx2"}}
    fitting = widest.get(torch.backends.cpu.get_cpu_capability(), {"neon_bf16", "neon", "portable"})
    assert cpu.CpuBackend(torch.bfloat16).name in {f"cpu (C++, {name})" for name in fitting}
