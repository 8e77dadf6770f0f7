"""Qwen's tower for any size of image, with M-RoPE positions for its tokens."""
