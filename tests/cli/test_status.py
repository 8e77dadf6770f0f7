import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc

from tectum.v1 import inference_pb2_grpc
from tectum.v1.inference_pb2 import StatusResponse
from tests.support.server import TECTUM

ADDRESS = "tectum-decode-0.tectum-decode.inference.svc.cluster.local:50051"


class StalledGateway(inference_pb2_grpc.InferenceServiceServicer):
    def Status(self, request, context):
        waiting = {
            "request_id": "0123456789",
            "reason": "embedding_window",
            "stalled": True,
            "age_seconds": 12,
            "seconds_without_progress": 11,
        }
        pod = {"role": "decode", "address": ADDRESS, "state": "ready", "waiting": [waiting]}
        encoder = {"role": "encoder", "state": "ready", "encoder_quantization": "int8"}
        return StatusResponse(pods=[pod, encoder])


def test_a_pipe_gets_whole_lines_and_whole_addresses():
    gateway = grpc.server(ThreadPoolExecutor(1))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(StalledGateway(), gateway)
    port = gateway.add_insecure_port("127.0.0.1:0")
    gateway.start()
    try:
        shown = subprocess.check_output([TECTUM, "status", f"--grpc-port={port}"], text=True)
    finally:
        gateway.stop(0)
    lines = shown.splitlines()
    assert lines[1].split() == ["decode", ADDRESS, "ready", "0"]
    assert lines[2].split() == ["encoder", "(int8)", "ready", "0"]
    assert f"01234567 in decode {ADDRESS}, 12 s old, stalled for 11 s on embedding_window" in lines
