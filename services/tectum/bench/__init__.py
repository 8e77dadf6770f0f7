"""`tectum bench`: a load generator for any OpenAI-compatible server, or for our gRPC."""
