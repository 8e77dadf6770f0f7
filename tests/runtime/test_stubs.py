import subprocess

from tests.support.server import ROOT


def test_the_committed_stubs_are_what_make_protos_generates(tmp_path):
    subprocess.run(["scripts/generate_stubs.sh", tmp_path], cwd=ROOT, check=True)

    def stubs(root):
        return {file.name: file.read_text() for file in (root / "tectum/v1").glob("*.py*")}

    assert stubs(ROOT / "services") == stubs(tmp_path)
