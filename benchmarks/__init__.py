"""Measurements of speed. Run them with the `bench-*` and `race` targets of the Makefile.

They borrow the tests' tiny models and simulators. No test imports a benchmark.
"""
