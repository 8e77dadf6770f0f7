"""Qwen3.5, dense or with experts: Gated DeltaNet between layers of gated attention."""
