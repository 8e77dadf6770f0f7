"""Audio is refused in the same words by the gateway and by the Python client."""

from collections.abc import Mapping

AUDIO_IS_NOT_SERVED = "audio is not served"
# What OpenAI, vLLM and transformers call it: as a part's type, or as the field that holds it.
_AUDIO_NAMES = ("input_audio", "audio_url", "audio", "audio_embeds", "output_audio")


def audio_refusal(given: object) -> str | None:
    """Why a part, a message or a body is refused, if it holds audio or asks for some."""
    if not isinstance(given, Mapping):
        return None
    kind = given.get("type")
    if isinstance(kind, str) and kind in _AUDIO_NAMES:
        return f"its type is {kind}, but {AUDIO_IS_NOT_SERVED}"
    for name in _AUDIO_NAMES:
        if name in given and _is_filled(given[name]):
            return f"it has {name}, but {AUDIO_IS_NOT_SERVED}"
    return None


def _is_filled(value: object) -> bool:
    """An array of samples has no truth value."""
    return bool(value) if isinstance(value, str | list | tuple | dict) else value is not None
