"""The decode service: scheduler, paged KV cache, sampling and the model runner."""
