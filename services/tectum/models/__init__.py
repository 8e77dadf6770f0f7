"""What a model is made of, and how it is loaded. Each family is a folder in `families`."""
