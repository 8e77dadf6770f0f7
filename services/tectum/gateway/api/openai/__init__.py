"""OpenAI's HTTP API, with vLLM's spellings for what it lacks."""
