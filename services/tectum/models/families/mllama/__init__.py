"""Llama 3.2 Vision: the decoder reads images through cross-attention."""
