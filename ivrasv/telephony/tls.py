"""TLS contexts and certificate loading."""

import ssl
from pathlib import Path

from ivrasv.errors import ConfigError


def load_certificate(context: ssl.SSLContext, chain_path: Path, key_path: Path | None) -> None:
    """Load a certificate, and its key from `key_path` or else from `chain_path`. Raises ConfigError."""
    try:
        # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
        context.load_cert_chain(chain_path, key_path, password="")
    except OSError as error:
        raise ConfigError(
            f"{chain_path} can't be served: {error.strerror}. "
            "Specify a PEM certificate and its unencrypted private key."
        ) from None


def create_server_context(chain_path: Path, key_path: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate(context, chain_path, key_path)
    return context


def create_client_context(ca_path: Path | None) -> ssl.SSLContext:
    """Return a context that trusts `ca_path`, or else the system's CA certificates. Raises ConfigError."""
    try:
        return ssl.create_default_context(cafile=ca_path)
    except OSError as error:
        raise ConfigError(
            f"telephony.sip.ca_file: {ca_path} can't be loaded: {error.strerror}. "
            "Specify a file of PEM certificates."
        ) from error
