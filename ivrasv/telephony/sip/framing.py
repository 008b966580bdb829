"""Framing of SIP messages on a TCP or TLS stream (RFC 3261 §18.3)."""

import re
from collections.abc import Iterator

from ivrasv.telephony.sip.headers import SipParseError
from ivrasv.telephony.sip.message import BLANK_LINE, MAX_MESSAGE_BYTES

# The CRLF keep-alive and its response (RFC 5626 §3.5.1).
PING = b"\r\n\r\n"
PONG = b"\r\n"

_CONTENT_LENGTH = re.compile(rb"\n(?:content-length|l)[ \t]*+:\s*+(\d{1,10})", re.IGNORECASE)
_LINE_BREAKS = re.compile(rb"[\r\n]+")


class StreamFramer:
    """Splits a byte stream into messages, independently of how the stream is chunked."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._search_offset = 0
        self._message_length: int | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield each complete message, and PING for a keep-alive. Raises SipParseError if one is too long."""
        self._buffer += data
        while not self._is_empty_or_partial_ping():
            if line_breaks := _LINE_BREAKS.match(self._buffer):
                is_ping = self._buffer.startswith(PING)
                del self._buffer[: line_breaks.end()]
                if is_ping:
                    yield PING
                continue
            self._message_length = self._message_length or self._find_message_length()
            if (self._message_length or len(self._buffer)) > MAX_MESSAGE_BYTES:
                raise SipParseError(f"message exceeds {MAX_MESSAGE_BYTES} bytes")
            if self._message_length is None or len(self._buffer) < self._message_length:
                return
            message = bytes(self._buffer[: self._message_length])
            del self._buffer[: self._message_length]
            self._search_offset = 0
            self._message_length = None
            yield message

    def _is_empty_or_partial_ping(self) -> bool:
        return len(self._buffer) < len(PING) and PING.startswith(self._buffer)

    def _find_message_length(self) -> int | None:
        """Return the length of the first message in bytes, or None if its headers are incomplete."""
        blank_line = BLANK_LINE.search(self._buffer, self._search_offset)
        if blank_line is None:
            # The last two bytes may be the start of the blank line.
            self._search_offset = max(0, len(self._buffer) - 2)
            return None
        content_length = _CONTENT_LENGTH.search(self._buffer, 0, blank_line.end())
        return blank_line.end() + (int(content_length[1]) if content_length else 0)
