"""Qwen3-VL, dense or with experts: Qwen's tower with deepstack, on a Qwen3 decoder."""
