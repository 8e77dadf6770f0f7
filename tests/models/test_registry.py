"""A family is one folder and its lines in the registry, and no other code knows its name."""

import ast
import re

from tectum.models.registry import FAMILIES
from tests.support.reference import MODALITIES
from tests.support.server import ROOT

SOURCE = ROOT / "services/tectum"
# The two tables that say what serves an architecture, and what serves a text_config.
TABLES = {SOURCE / "models/registry.py", SOURCE / "models/backbones.py"}
# vLLM names its parsers of tool calls and of reasoning after models. Those names are of formats.
PARSER_NAMES = {"gemma4", "llama", "mistral", "qwen3"}


def names_in(code):
    """The strings that are a model_type or an architecture, or the start of one."""
    names = [*MODALITIES, *FAMILIES]
    strings = {
        node.value
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    starts = {string for string in strings if re.fullmatch(r"\w{4,}", string)}
    return {s for s in strings if s in names} | {
        start for start in starts if any(name.startswith(start) for name in names)
    }


def test_the_search_finds_a_name_however_it_is_tested():
    code = "a == 'qwen3_vl' or b.startswith(('mllama', 'qwen')) or c['layers'] or d in {'opt': 1}"
    assert names_in(code) == {"qwen3_vl", "mllama", "qwen", "opt"}


def test_no_code_outside_a_family_has_its_name():
    found = {}
    for file in set(SOURCE.rglob("*.py")) - TABLES:
        if file.is_relative_to(SOURCE / "models/families"):
            continue
        names = names_in(file.read_text()) - {"gemm"}  # AWQ's layout, and no part of "gemma".
        if not file.is_relative_to(SOURCE / "models"):
            names -= PARSER_NAMES
        if names:
            found[str(file.relative_to(SOURCE))] = names
    assert found == {}


def test_no_code_outside_a_family_imports_it():
    importers = [
        file
        for file in SOURCE.rglob("*.py")
        if not file.is_relative_to(SOURCE / "models/families")
        and "tectum.models.families" in file.read_text()
    ]
    assert importers == [SOURCE / "models/registry.py"]


def test_every_folder_is_registered():
    folders = {file.parent.name for file in SOURCE.glob("models/families/*/spec.py")}
    assert folders == {family.folder for family in FAMILIES.values()}
