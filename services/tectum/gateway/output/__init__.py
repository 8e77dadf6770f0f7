"""From token ids to what the client sees: reasoning, text, tool calls and finish reasons.

choices       takes each token of one choice through the steps below, to a delta
detokenizer   turns tokens into text
reasoning     separates the model's thinking from its answer
stop_strings  ends the answer at a stop string
tools/        separates tool calls from the answer
pooling       turns pooled vectors into embeddings, or into a ranking
text_reader   lets those parsers read text that has not all arrived yet
"""
