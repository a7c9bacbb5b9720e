"""HTTPS, under vLLM's flags."""

import ssl
from pathlib import Path

from jaxinfer.server.settings import ServerSettings


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """Read the certificates, or return None if the server speaks plain HTTP."""
    if not settings.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    certificate = _file("ssl_certfile", settings.ssl_certfile)
    key = _file("ssl_keyfile", settings.ssl_keyfile) if settings.ssl_keyfile else None
    try:
        # The empty password keeps OpenSSL from asking for one on the terminal.
        context.load_cert_chain(certificate, key, password=lambda: "")
    except OSError as error:
        raise ValueError(
            "ssl_certfile and ssl_keyfile must hold a certificate and its key, as PEM without a "
            f"password ({error})"
        ) from None
    if settings.ssl_ca_certs:
        try:
            context.load_verify_locations(_file("ssl_ca_certs", settings.ssl_ca_certs))
        except OSError as error:
            raise ValueError(f"ssl_ca_certs must hold certificates as PEM ({error})") from None
    if settings.ssl_ciphers:
        try:
            context.set_ciphers(settings.ssl_ciphers)
        except ssl.SSLError:
            raise ValueError("ssl_ciphers: OpenSSL knows none of them") from None
    return context


def _file(setting: str, name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"{setting}: there is no file '{path}'")
    return path
