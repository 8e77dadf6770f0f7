"""Qwen2-VL and Qwen2.5-VL: Qwen's tower on a Qwen2 decoder."""
