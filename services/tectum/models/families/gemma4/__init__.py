"""Gemma 4: sliding and full layers with heads of two sizes, and a tower for any image shape."""
