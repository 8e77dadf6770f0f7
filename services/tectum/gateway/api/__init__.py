"""Where a request comes in, and where its answer goes out.

admission  opens an account for each call, and says when a refused one should come back
routes     the HTTP routes
http/      what the HTTP APIs share
openai/    OpenAI's HTTP API
anthropic/ Anthropic's HTTP API
grpc/      the public gRPC API
timeouts   the limits on how long a client may keep the gateway waiting
siblings   the gateway's other processes, if it has several
status     what `tectum status` shows
"""
