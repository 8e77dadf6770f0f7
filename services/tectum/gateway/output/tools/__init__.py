"""Tool calls: how each family writes them, and reading them from a stream of text."""
