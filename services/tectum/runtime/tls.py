"""Certificates: the gateway's own, and the set that the services show each other."""

import ssl
from pathlib import Path

import grpc

from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings

# Pods are dialled by address, so every internal certificate bears this one name.
INTERNAL_NAME = "tectum-internal"


def public_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.ssl_certfile or settings.ssl_keyfile):
        return None
    if not (settings.ssl_certfile and settings.ssl_keyfile):
        raise StartupError("--ssl-certfile and --ssl-keyfile must be given together")
    pair = _read_pair(
        Path(settings.ssl_keyfile), Path(settings.ssl_certfile), "--ssl-certfile, --ssl-keyfile"
    )
    return grpc.ssl_server_credentials([pair])


def internal_server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not settings.internal_tls_dir:
        return None
    authority, key, certificate = _read_internal(Path(settings.internal_tls_dir))
    return grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)


def internal_client_credentials(settings: Settings) -> grpc.ChannelCredentials | None:
    if not settings.internal_tls_dir:
        return None
    return grpc.ssl_channel_credentials(*_read_internal(Path(settings.internal_tls_dir)))


def _read_internal(folder: Path) -> tuple[bytes, bytes, bytes]:
    pair = _read_pair(folder / "tls.key", folder / "tls.crt", "--internal-tls-dir")
    try:
        return (folder / "ca.crt").read_bytes(), *pair
    except OSError as error:
        raise StartupError(f"{error} (--internal-tls-dir)") from None


def _read_pair(key: Path, certificate: Path, flags: str) -> tuple[bytes, bytes]:
    try:
        # gRPC would say only that it cannot listen.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return key.read_bytes(), certificate.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot use {certificate} with {key}: {error} ({flags})") from None
