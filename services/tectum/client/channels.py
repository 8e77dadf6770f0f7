"""The options of a client's gRPC channel."""

import json

# A gRPC server that is stopping cancels the calls that it has received but not begun. Sent again,
# they go to another gateway. gRPC repeats no call that has had an answer, or that we cancelled.
_RETRY_POLICY = {
    "retryableStatusCodes": ["CANCELLED"],
    "maxAttempts": 3,
    "initialBackoff": "0.1s",
    "maxBackoff": "1s",
    "backoffMultiplier": 4,
}

CHANNEL_OPTIONS = [
    (
        "grpc.service_config",
        json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": _RETRY_POLICY}]}),
    ),
    # A larger request is not kept for that. The default, 256 KiB, would leave out every photo.
    ("grpc.per_rpc_retry_buffer_size", 32 * 2**20),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A call can be silent for minutes while it queues. Pings tell that from a server that has gone
    # without closing the connection, for which the call would otherwise wait for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]
