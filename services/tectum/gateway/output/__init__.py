"""From token ids to what the client sees: text, tool calls and finish reasons.

choices      takes each token of one choice through the steps below, to a delta
detokenizer  turns tokens into text, and finds stop strings
tools/       separates tool calls from that text
"""
