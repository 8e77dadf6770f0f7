"""OpenAI's Responses API, without the part that stores conversations.

items   the items of `input`, and the messages that they make
body    the rest of a request
answer  the response and its events
"""
