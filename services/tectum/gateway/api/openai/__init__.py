"""OpenAI's HTTP API, with vLLM's fields for what it lacks."""
