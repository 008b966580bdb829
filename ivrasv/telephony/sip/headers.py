"""Parsers for SIP header values: URIs, name-addr values and Via (RFC 3261 §25)."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from ivrasv.common.net import parse_ip

MAX_PORT = 65535

_QUOTED_STRING = r'"(?:[^"\\]|\\.)*+"'
# The closing quote is optional. Otherwise every unmatched opening quote would be scanned to the end of the
# header, which takes quadratic time.
_LIST_ITEM = re.compile(rf'(?:{_QUOTED_STRING}?|<[^<>]*+>|[^,"<]++)++')
_PARAMETER = re.compile(rf';\s*+([^\s;="]++)\s*+(?:=\s*+({_QUOTED_STRING}|[^\s;]*+))?')
# A `<` inside a quoted display name does not start the URI. Otherwise a display name could spoof the number.
_NAME_ADDR = re.compile(rf'(?:{_QUOTED_STRING}|[^"<]++)*+<([^<>]*+)>(.*)')
_HOST_PORT = r"(\[[0-9a-fA-F:.]++\]|[\w.-]++)(?:\s*+:\s*+(\d{1,5}))?"
_SIP_URI = re.compile(rf"(?:([^@]*+)@)?{_HOST_PORT}(;[^?]*+)?(?:\?.*)?", re.ASCII)
_VIA = re.compile(rf"SIP\s*+/\s*+2\.0\s*+/\s*+\w++\s++{_HOST_PORT}\s*+(;.*)?", re.ASCII | re.IGNORECASE)
_VISUAL_SEPARATORS = re.compile(r"[-.()]")  # RFC 3966 §5.1.1


class SipParseError(Exception):
    """A peer sent invalid SIP or SDP.

    The message is logged and returned in a Warning header, so it must not quote the peer's text.
    """


def split_list(text: str) -> list[str]:
    """Split a header value at the commas that are outside quotes and angle brackets."""
    items = _LIST_ITEM.findall(text) if '"' in text or "<" in text else text.split(",")
    return list(filter(None, map(str.strip, items)))


def parse_parameters(text: str) -> dict[str, str]:
    """Return the `;name=value` parameters in `text`, with lower-case names."""
    return {name.lower(): value for name, value in _PARAMETER.findall(text)} if text else {}


def normalise_ip_literal(host: str) -> str | None:
    """Return the canonical form of an IP address, or None for a host name or a scoped address."""
    try:
        return None if "%" in host else str(parse_ip(host))
    except ValueError:
        return None


def _parse_port(text: str | None) -> int | None:
    if not text:
        return None
    port = int(text)
    if not 0 < port <= MAX_PORT:
        raise SipParseError(f"port must be from 1 to {MAX_PORT}, got {port}")
    return port


def _parse_user(userinfo: str) -> str:
    """Return the percent-decoded user, without a password or telephone-number parameters."""
    user = unquote(userinfo.partition(";")[0].partition(":")[0])
    if not user.isprintable():
        raise SipParseError("control character in the user part of a URI")
    return user


@dataclass(slots=True)
class Uri:
    """A parsed URI. Only `sip` and `sips` URIs have a host, a port and parameters."""

    text: str
    scheme: str
    user: str
    host: str
    port: int | None
    parameters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        scheme, colon, remainder = text.partition(":")
        scheme = scheme.lower()
        if not colon or " " in text or not text.isprintable():
            raise SipParseError("invalid URI")
        if scheme not in ("sip", "sips"):
            user = _VISUAL_SEPARATORS.sub("", _parse_user(remainder)) if scheme == "tel" else ""
            return cls(text, scheme, user, "", None, {})
        match = _SIP_URI.fullmatch(remainder)
        if not match:
            raise SipParseError("invalid SIP URI")
        userinfo, host, port, parameter_text = match.groups("")
        user = _parse_user(userinfo)
        parameters = parse_parameters(parameter_text)
        if parameters.get("user", "").lower() == "phone":
            user = _VISUAL_SEPARATORS.sub("", user)
        return cls(text, scheme, user, host.strip("[]"), _parse_port(port), parameters)


@dataclass(slots=True)
class NameAddr:
    """The value of a From, To, Contact or Route header: a URI and the header's parameters."""

    text: str
    uri: Uri
    parameters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _NAME_ADDR.fullmatch(text):
            return cls(text, Uri.parse(match[1]), parse_parameters(match[2]))
        # Without angle brackets, every parameter belongs to the header (RFC 3261 §20.10).
        return cls(text, Uri.parse(text.partition(";")[0]), parse_parameters(text))

    @property
    def tag(self) -> str:
        return self.parameters.get("tag", "")


@dataclass(slots=True)
class Via:
    """One value of a Via header. `host` and `port` are its sent-by address."""

    text: str
    host: str
    port: int | None
    parameters: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _VIA.fullmatch(text)
        if not match:
            raise SipParseError("missing or invalid Via header")
        host, port, parameter_text = match.groups("")
        return cls(text, host.strip("[]"), _parse_port(port), parse_parameters(parameter_text))

    @property
    def branch(self) -> str:
        return self.parameters.get("branch", "")

    def add_received_params(self, source_host: str, source_port: int) -> str:
        """Return the value with `received` and `rport` filled in (RFC 3261 §18.2.1, RFC 3581 §4)."""
        if "rport" in self.parameters:
            received = {"received": source_host, "rport": str(source_port)}
        elif source_host != self.host:
            received = {"received": source_host}
        else:
            return self.text
        sent_by = self.text.partition(";")[0]
        parameters = (self.parameters | received).items()
        return sent_by + "".join(f";{name}={value}" if value else f";{name}" for name, value in parameters)
