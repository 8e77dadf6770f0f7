"""OPT: a text model with learned positions and layer norms."""
