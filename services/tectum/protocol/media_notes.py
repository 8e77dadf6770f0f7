"""What the model did not see as it was sent, in words, for the commands that show no usage."""

from collections.abc import Mapping
from typing import Any


def media_notes(usage: Mapping[str, Any]) -> list[str]:
    """It takes gRPC's `Usage`, or HTTP's `prompt_tokens_details`."""
    notes = []
    if usage.get("scaled_media"):
        notes.append("the server scaled media down to fit its limits")
    if usage.get("animated_images"):
        notes.append("only the first frame of an animation was used")
    if lost := sum(usage.get("unreadable_video_frames", ())):
        notes.append(f"{lost} video frames were damaged or lost")
    return notes
