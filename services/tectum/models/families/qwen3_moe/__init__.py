"""Qwen3-MoE: a text model whose MLPs are mixtures of experts."""
