"""Programs that know nothing of Tectum's Python."""

import json
import shutil

from tests.support.media import user
from tests.support.server import ROOT
from tests.support.tools import run


def test_a_node_client_made_from_the_proto_streams_cancels_and_reads_an_error(
    tiny_server, tmp_path
):
    folder = shutil.copytree(ROOT / "tests/client/node", tmp_path / "node")
    shutil.copy(ROOT / "protos/tectum/v1/inference.proto", folder)
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
    with tiny_server.counting() as rise:
        results = json.loads(
            run("node", "client.js", "inference.proto", tiny_server.address, cwd=folder)
        )
        tiny_server.wait_until_nothing_is_held()
    assert results["streamed"] == {"text": tiny_server.chat(user("Hello")).text}
    assert (results["cancelled"]["code"], rise["tectum_requests_ended_total:CANCELLED"]) == (
        "CANCELLED",
        1,
    )
    assert results["refused"]["code"] == "NOT_FOUND"
    assert "'other' is not served" in results["refused"]["details"]
