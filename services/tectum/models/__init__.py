"""What a model is made of, and how it is loaded.

The files here describe a model to every service, and import no torch. `registry` is the way in.
"""
