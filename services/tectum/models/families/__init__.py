"""One folder for each family of models, named in `registry`."""
