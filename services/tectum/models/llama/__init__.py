"""Llama, and the text models that share its architecture."""
