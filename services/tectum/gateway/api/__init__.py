"""Where a request comes in: gRPC and OpenAI's HTTP API, and admission."""
