"""Last stage: from logits to tokens."""
