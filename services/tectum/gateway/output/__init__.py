"""From token ids to what the client sees: text, tool calls and endings."""
