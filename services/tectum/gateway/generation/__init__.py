"""A running request: its stream with a decode pod, and the units that the pod asks for.

generation     the answer as a stream of deltas, with failover to another decode pod
placement      chooses the decode pod, at first and after each failover
decode_stream  one gRPC stream with one decode pod
unit_supplier  has an encoder encode each unit that the decode pod needs
"""
