"""A running request: its stream with a decode pod, and the units that the pod asks for.

generation     the answer as a stream of deltas
pooling        a vector for each prompt, for embeddings and reranking
failover       runs either on a decode pod, and moves it to another
usage          what a prompt and its answer took
placement      chooses the decode pod, at first and after each failover
decode_stream  one call to one decode pod
unit_supplier  has an encoder encode each unit that the decode pod needs
early_encoding has a new video's first units encoded while the rest is being decoded
encode_stream  one call to one encoder
"""
