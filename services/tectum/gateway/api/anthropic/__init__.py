"""Anthropic's Messages API.

blocks  the content blocks of a request, and the messages that they make
body    the rest of a request
answer  the message that answers it, and its events
"""
