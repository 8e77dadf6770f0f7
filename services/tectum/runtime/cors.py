"""--allowed-origins: the web pages that a browser lets call this server."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

# A page can read only the headers that are listed.
_EXPOSED = (
    "retry-after",
    "tectum-animated-images",
    "tectum-scaled-media",
    "tectum-unreadable-video-frames",
)


def allowing(origins: Sequence[str], app: ASGIApp) -> ASGIApp:
    """It goes outside the check of API keys: a preflight has none, and a page must see a 401."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),  # The SDKs send many of their own.
        allow_private_network=True,
        expose_headers=_EXPOSED,
    )
