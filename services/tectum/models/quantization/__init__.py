"""Quantized checkpoints: one module for each method.

A method checks its config and says how a layer is stored. It reads no weights and imports no torch,
so a checkpoint can be refused before its weights are downloaded.
"""
