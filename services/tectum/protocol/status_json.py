"""A status as `tectum status --json` prints it, and as the route /status gives it."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from tectum.v1.inference_pb2 import StatusResponse


def status_json(status: StatusResponse) -> dict[str, Any]:
    return MessageToDict(
        status,
        always_print_fields_with_no_presence=True,
        preserving_proto_field_name=True,
        unquote_int64_if_possible=True,
    )
