"""LLaVA-NeXT-Video: a CLIP tower on the tiles of an image, or on pooled frames."""
