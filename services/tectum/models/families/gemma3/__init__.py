"""Gemma 3: a SigLIP tower, and sliding and full layers in which an image attends both ways."""
