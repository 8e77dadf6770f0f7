"""The docs' examples run, as do those of each release, and their links lead somewhere."""

import json
import os
import re
import subprocess
import sys

import pytest

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.media import clip, picture
from tests.support.pdfs import numbered_pdf
from tests.support.server import ROOT, TECTUM
from tests.support.tools import tool

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
WITH_EXAMPLES = ["README.md", "client/README.md"]
WITH_EXAMPLES += [f"docs/{name}.md" for name in ("api", "agents", "documents", "search", "live")]
INVOICE = {"type": "object", "properties": {"paid": {"type": "boolean"}}, "required": ["paid"]}


def api_examples():
    """An example that a release shares with today's page is run once."""
    examples = {}
    pages = [ROOT / name for name in WITH_EXAMPLES]
    for page in [*pages, *sorted(ROOT.glob("tests/released/*/api.md"))]:
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
            name = f"{page.relative_to(ROOT)}-{language}"
            if language != "json" and not code.startswith("make "):
                examples.setdefault(code, pytest.param(language, code, id=name))
    return list(examples.values())


@pytest.mark.parametrize(("language", "code"), api_examples())
def test_each_example_of_the_api_prints_an_answer(language, code, tiny_server, tiny_vlm, tmp_path):
    picture(0).save(tmp_path / "photo.jpg")
    (tmp_path / "clip.mp4").write_bytes(clip([picture(1), picture(2)]))
    (tmp_path / "invoice.pdf").write_bytes(numbered_pdf(3))
    (tmp_path / "invoices").mkdir()
    (tmp_path / "invoices/1.pdf").write_bytes(numbered_pdf(1))
    (tmp_path / "invoice.json").write_text(json.dumps(INVOICE))
    ports = {"PORT": str(tiny_server.port), "GRPC_PORT": str(tiny_server.grpc_port)}
    code = code.replace(":8000", f":{ports['PORT']}").replace(":50051", f":{ports['GRPC_PORT']}")
    path = [TECTUM.parent, *([tool("grpcurl").parent] if "grpcurl" in code else [])]
    environment = os.environ | {f"TECTUM_{name}": port for name, port in ports.items()}
    environment["PATH"] = os.pathsep.join([*map(str, path), os.environ["PATH"]])
    result = subprocess.run(
        [
            *{"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}[language],
            code.replace(DEFAULT_MODEL, str(tiny_vlm)).replace(".venv/bin/", ""),
        ],
        cwd=tmp_path,
        env=environment if language == "sh" else None,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout
    assert '"error": {' not in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named
    assert [name for name in named if not (ROOT / "services/tectum" / name).exists()] == []
