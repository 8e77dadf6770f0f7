"""Model families. Each is a folder, and a line in `registry`."""
