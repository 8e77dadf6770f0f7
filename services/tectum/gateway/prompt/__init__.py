"""From messages to a plan: the chat template, tokens, placeholders and sampling settings."""
