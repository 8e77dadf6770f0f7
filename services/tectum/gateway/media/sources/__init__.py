"""Where an item comes from, and getting the bytes of its file."""
