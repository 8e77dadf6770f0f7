"""A running request: its stream with a decode pod, and the units that the pod asks for."""
