"""The encoder service: the vision tower, and this pod's shard of the encoder cache."""
