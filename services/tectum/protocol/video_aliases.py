"""qwen-vl-utils' names for a video's start and end, which the clients and the HTTP APIs take."""

from typing import Any

VIDEO_ALIASES = {"video_start": "start", "video_end": "end"}


def resolve_video_aliases(fields: dict[str, Any]) -> None:
    """Renames them in place. Raises ValueError if a field has another value under each name."""
    for alias, name in VIDEO_ALIASES.items():
        if alias in fields:
            seconds = fields.pop(alias)
            if name in fields and fields[name] != seconds:
                raise ValueError(f"{name} is {fields[name]}, but {alias} is {seconds}")
            fields[name] = seconds
