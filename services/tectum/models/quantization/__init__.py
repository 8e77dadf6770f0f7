"""Quantized checkpoints: one module for each method."""
