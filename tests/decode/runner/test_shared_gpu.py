import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import trustme

from tectum.decode.runner.shared_gpu import encoder_peak_bytes
from tectum.runtime.addresses import free_ports
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tests.support.certificates import write_internal_set
from tests.support.server import Server, eventually

PEAK = 12_345_678_901
# On a CPU the peak is 0, so this encoder reports PEAK instead, once its stdin has a line.
ENCODER = f"""
from tectum.cli.main import main
from tectum.encoder import profile_run

def held_back(*_):
    print("profiling", flush=True)
    input()
    return {PEAK}

profile_run.profile_run = held_back
main()
"""


def test_decode_waits_for_a_loading_encoder_and_reads_its_peak_either_way(tiny_vlm, tmp_path):
    certificates = str(write_internal_set(trustme.CA(), tmp_path / "tls"))
    flags = [f"--internal-tls-dir={certificates}", "--await-gateway=true"]
    program = [sys.executable, "-c", ENCODER]
    with (
        ThreadPoolExecutor() as threads,
        Server("encoder", tiny_vlm, *flags, program=program, stdin=subprocess.PIPE) as encoder,
    ):
        eventually(lambda: "profiling" in encoder.log or encoder.process.poll() is not None)
        common = {"internal_tls_dir": certificates, "shared_gpu_timeout": 0.5}
        over_grpc = Settings(shares_gpu_with_grpc=encoder.address, **common)
        over_http = Settings(shares_gpu_with=f"127.0.0.1:{encoder.port}", **common)
        peaks = [threads.submit(encoder_peak_bytes, way) for way in (over_grpc, over_http)]
        assert not wait(peaks, timeout=1.5).done
        with encoder.process.stdin as stdin:
            stdin.write(b"\n")
        assert [peak.result() for peak in peaks] == [PEAK, PEAK]
        eventually(lambda: "ready: a cache" in encoder.log)
        assert encoder.status_of("/readyz") == 503  # It still waits for a gateway.


@pytest.mark.parametrize("name", ["shares_gpu_with_grpc", "shares_gpu_with"])
@pytest.mark.parametrize("what_is_there", ["nothing", "another service"])
def test_the_wait_ends_when_no_encoder_is_there(name, what_is_there, tiny_server):
    if what_is_there == "nothing":
        (port,) = free_ports(1)
    else:
        arguments = tiny_server.children()["decode"].cmdline()
        prefix = "--grpc-port=" if name.endswith("grpc") else "--port="
        (port,) = [word.removeprefix(prefix) for word in arguments if word.startswith(prefix)]
    with pytest.raises(StartupError) as refusal:
        encoder_peak_bytes(Settings(**{name: f"127.0.0.1:{port}"}, shared_gpu_timeout=0.1))
    flag = "--" + name.replace("_", "-")
    assert f"at 127.0.0.1:{port} ({flag}) for 0.1 s (--shared-gpu-timeout)" in str(refusal.value)


def test_serve_gives_decode_the_grpc_address_of_its_encoder(tiny_server):
    (encoder,) = [pod for pod in tiny_server.status() if pod.role == "encoder"]
    assert f"--shares-gpu-with-grpc={encoder.address}" in tiny_server.children()["decode"].cmdline()
