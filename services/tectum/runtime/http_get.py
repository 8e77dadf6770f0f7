"""A plain GET from one of our own services: no proxy, no redirect, no heavy import."""

import http.client
import ssl

_TIMEOUT_SECONDS = 2


def http_get(address: str, path: str, *, tls: bool = False) -> bytes | None:
    """The body of a 200 answer, else None."""
    connection = http.client.HTTPConnection(address, timeout=_TIMEOUT_SECONDS)
    if tls:
        # The certificate is not checked. TLS is used only to ask our own gateway whether it is
        # ready, at an address that its certificate does not name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPSConnection(address, timeout=_TIMEOUT_SECONDS, context=context)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
