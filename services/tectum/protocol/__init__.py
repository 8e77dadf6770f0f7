"""The values that the three services exchange, and their form on the wire."""
