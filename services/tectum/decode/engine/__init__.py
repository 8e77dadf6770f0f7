"""Second stage: what runs in each step, and in which KV blocks. No torch, gRPC or clock."""
