"""Which unknown fields inside a message, a part or a tool may be left out.

Clients send back the objects that a server gave them, with their own bookkeeping added. Any other
field may hold content or change the answer, so it is refused by name. The HTTP API and the Python
client both follow this rule.
"""

_HARMLESS = frozenset(
    {
        # Hints for a provider's cache, billing or transport.
        "cache_control",
        "eager_input_streaming",
        "include_obfuscation",
        "prompt_cache_breakpoint",
        "weight",
        # Labels and bookkeeping.
        "additional_kwargs",
        "agent",
        "caller",
        "createdAt",
        "created_at",
        "extras",
        "id",
        "index",
        "metadata",
        "name",
        "provider_specific_fields",
        "response_metadata",
        "sender",
        "timestamp",
        "type",
        "uuid",
        # Facts about an earlier answer or tool result, whose text is in its content.
        "annotations",
        "citations",
        "finish_reason",
        "is_error",
        "logprobs",
        "model",
        "parsed",
        "parsed_arguments",
        "phase",
        "status",
        "usage",
        # Another provider's signed record of its reasoning, which only that provider can use.
        "extra_content",
        "reasoning_details",
        "reasoning_items",
        "signature",
        "thinking_blocks",
        "thought_signature",
        # A file's format is told from its bytes.
        "filename",
        "format",
        "media_type",
        "mime_type",
    }
)
# Other servers continue an assistant's message that has one of these set to true.
_HARMLESS_IF_FALSE = ("partial", "prefix")


def is_harmless(name: str, value: object) -> bool:
    if name in _HARMLESS or value is None:
        return True
    if isinstance(value, str | list | tuple | dict):
        return not value
    return value is False and name in _HARMLESS_IF_FALSE
