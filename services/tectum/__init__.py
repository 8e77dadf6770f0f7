"""Tectum: a server for vision-language models."""
