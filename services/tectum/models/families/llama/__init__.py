"""Llama, and the text models that share its decoder: Qwen2 and Qwen3."""
