"""`make bench-gpu`: serving and the kernels, on a GPU, from a checkout that was never installed."""
