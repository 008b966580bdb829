"""The shared secret with which Asterisk proves that an enrolment request comes from its dialplan."""

import hashlib
import hmac
import os
import re
import secrets
import stat
from pathlib import Path

from ivrasv.errors import ConfigError

SETTING_NAME = "telephony.asterisk.enrol_secret"
_ASTERISK_FILENAME = "ivrasv.secret"
_SECRET_LENGTH = 64
_SECRET_PATTERN = re.compile(rb"[0-9a-fA-F]{%d}" % _SECRET_LENGTH)
_CREATE_HINT = "Create it with `openssl rand -hex 32`, as docs/asterisk.md shows."


def read_secret(path: Path | None) -> bytes:
    """Return the secret in `path`. Raises ConfigError if it is unset, unreadable, exposed or malformed."""
    if path is None:
        raise ConfigError(
            f"Enrolment from a dialplan requires a secret. Set {SETTING_NAME}, as docs/asterisk.md shows."
        )
    try:
        with path.open("rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            secret = file.read(2 * _SECRET_LENGTH).rstrip()
    except FileNotFoundError:
        raise ConfigError(f"{SETTING_NAME}: {path} does not exist. {_CREATE_HINT}") from None
    except OSError as error:
        raise ConfigError(
            f"{SETTING_NAME}: {path}: {error.strerror}. Specify a file that the daemon's user can read."
        ) from None
    if mode & stat.S_IRWXO:
        raise ConfigError(
            f"{SETTING_NAME}: {path} is accessible to other users (mode {stat.S_IMODE(mode):o}). "
            "Run `chmod o=` on it, and replace the secret."
        )
    if not _SECRET_PATTERN.fullmatch(secret):
        raise ConfigError(
            f"{SETTING_NAME}: {path} must contain {_SECRET_LENGTH} hexadecimal digits. {_CREATE_HINT}"
        )
    return secret


class SecretChallenge:
    """A challenge-response exchange in which Asterisk hashes its copy of the secret with a random nonce.

    The secret therefore appears neither in application arguments, which the verbose log and CDRs record,
    nor on the connection, which the AGI debug log records. SHA-1 is the strongest hash in Asterisk 16.
    The daemon chooses the whole message, so neither collisions nor length extension enable a forgery.
    """

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._nonce = secrets.token_hex(16).encode()

    @property
    def command(self) -> bytes:
        """The AGI command that makes Asterisk compute the digest."""
        secret_expression = b"${FILE(${ASTETCDIR}/%s,0,%d)}" % (_ASTERISK_FILENAME.encode(), _SECRET_LENGTH)
        return b"GET FULL VARIABLE ${SHA1(%s%s)}\n" % (secret_expression, self._nonce)

    def verify_response(self, response: bytes) -> None:
        """Raise ConfigError unless `response` contains the expected digest."""
        expected_digest = hashlib.sha1(self._secret + self._nonce).hexdigest()
        if not hmac.compare_digest(response, f"200 result=1 ({expected_digest})\n".encode()):
            raise ConfigError(
                f"The enrolment request did not prove {SETTING_NAME}. Copy that file to {_ASTERISK_FILENAME} "
                "in Asterisk's configuration directory, make it readable by Asterisk's user, and load "
                "func_env and func_sha1."
            )
