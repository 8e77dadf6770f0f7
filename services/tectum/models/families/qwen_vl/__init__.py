"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a tower for any size of image, and M-RoPE."""
