"""Builds tectum-client from the server's own source, less the services and the models."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LEFT_OUT = {"decode", "encoder", "gateway", "models", "__pycache__"}


class SharedSource(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        # An sdist has copies, laid out as in the repository.
        root = here if (here / "services").is_dir() else here.parent
        prefix = "services/" if self.target_name == "sdist" else ""
        files = build_data["force_include"]
        for entry in (root / "services/tectum").iterdir():
            if entry.name not in LEFT_OUT:
                files[str(entry)] = f"{prefix}tectum/{entry.name}"
        files[str(root / "LICENSE")] = "LICENSE" if prefix else "tectum/LICENSE"
