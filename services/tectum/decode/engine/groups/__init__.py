"""Cache groups: for each kind of layer, what it keeps in the one pool, and what may be reused."""
