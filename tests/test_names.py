"""A search for a class's name finds one thing."""

import ast
from collections import defaultdict

from tests.support.server import ROOT

FOLDERS = ["services/tectum", "kernels/tectum_kernels", "benchmarks", "scripts"]


def test_no_two_classes_share_a_name():
    files_by_name = defaultdict(list)
    for folder in FOLDERS:
        for file in (ROOT / folder).rglob("*.py"):
            if "_pb2" in file.name:  # A wire message is named after the value that it carries.
                continue
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ClassDef):
                    files_by_name[node.name.lstrip("_")].append(file.relative_to(ROOT))
    assert "Scheduler" in files_by_name
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
