"""First stage: gRPC streams from gateways, and the thread on which the engine runs."""
