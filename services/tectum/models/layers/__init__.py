"""Torch modules that families share, written against the kernel interface."""
