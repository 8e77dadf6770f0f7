"""How a response says what the model did not see as it was sent."""

from collections.abc import Sequence

from tectum.gateway.generation.usage import Usage
from tectum.gateway.request import Json


def prompt_details(usages: Sequence[Usage]) -> Json:
    return {"cached_tokens": sum(usage.cached_tokens for usage in usages), **media_details(usages)}


def media_details(usages: Sequence[Usage]) -> Json:
    details: Json = {}
    if frames := [count for usage in usages for count in usage.video_frames]:
        details["video_frames"] = frames
    if unreadable := [count for usage in usages for count in usage.unreadable_video_frames]:
        details["unreadable_video_frames"] = unreadable
    if scaled := [index for usage in usages for index in usage.scaled_media]:
        details["scaled_media"] = scaled
    if animated := [index for usage in usages for index in usage.animated_images]:
        details["animated_images"] = animated
    return details


def media_headers(usage: Usage) -> dict[str, str]:
    """What the model did not see as it was sent. A stream may have no usage to say so in."""
    headers = {}
    if usage.scaled_media:
        headers["tectum-scaled-media"] = usage.scaled_media
    if usage.animated_images:
        headers["tectum-animated-images"] = usage.animated_images
    if any(usage.unreadable_video_frames):
        headers["tectum-unreadable-video-frames"] = usage.unreadable_video_frames
    return {name: ",".join(map(str, numbers)) for name, numbers in headers.items()}
