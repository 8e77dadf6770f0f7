"""Measurements of speed. Run them with the `bench-*` and `race` targets of the Makefile."""
