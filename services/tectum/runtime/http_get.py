"""A plain GET from one of our own services: no proxy, no redirect, no heavy import."""

import http.client

_TIMEOUT_SECONDS = 2


def http_get(address: str, path: str) -> bytes | None:
    """The body of a 200 answer, else None."""
    connection = http.client.HTTPConnection(address, timeout=_TIMEOUT_SECONDS)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
