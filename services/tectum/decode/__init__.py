"""The decode service: the language model and its paged KV cache.

A request passes `service`, `engine`, `runner` and `sampling`, in that order.
"""
