"""Where a request comes in, and where its answer goes out.

admission  counts the open calls and their bytes, and refuses what is over a limit
openai/    OpenAI's HTTP API
grpc/      the public gRPC API
timeouts   the limit on how long a client may keep the gateway waiting
status     what `tectum status` shows
"""
