"""Parses the DTMF bodies of INFO requests. No RFC defines them: RFC 6086 calls them legacy INFO usage."""

import re

from ivrasv.speech.audio import RATE
from ivrasv.telephony.dtmf import SignalledDigit
from ivrasv.telephony.dtmf_events import DTMF_DIGITS, EVENT_END_FLAG, EVENT_PAYLOAD
from ivrasv.telephony.sip.headers import SipParseError

_EVENT_CONTENT_TYPE = "audio/telephone-event"
DTMF_CONTENT_TYPES = (
    "application/dtmf-relay",
    "application/dtmf",
    "application/vnd.nortelnetworks.digits",
    _EVENT_CONTENT_TYPE,
)

_FIELD_SEPARATOR = re.compile(r"[\r\n;,\0]")
_FIELD = re.compile(r"(?:(?P<name>[a-z]++)\s*+[=:]\s*+)?(?P<value>\S*+)\s*+", re.ASCII)
_DIGIT_FIELD_NAMES = ("signal", "d", "digit", "dtmf", None)
"""In order of precedence, because `d` is the duration in a body that has `signal`. None is a bare value."""
_DIGITS_BY_VALUE = {
    value: digit
    for code, digit in enumerate(DTMF_DIGITS)
    for value in (digit.lower(), str(code), f"{code:02}")
}
# A blank signal updates the duration of the previous digit. The others are a hook flash.
_NON_DIGIT_VALUES = ("", "16", "!", "r", "hf")
_MAX_DURATION_MS = 10_000


def parse_info_digit(content_type: str, body: bytes) -> SignalledDigit | None:
    """Return the digit in `body`, or None if it signals something else. Raises SipParseError."""
    if content_type == _EVENT_CONTENT_TYPE:
        return _parse_event_body(body)
    fields = _parse_fields(body.decode("latin-1").lower())
    value = next((fields[name] for name in _DIGIT_FIELD_NAMES if name in fields), None)
    if value in _NON_DIGIT_VALUES or not body.strip():
        return None
    if value not in _DIGITS_BY_VALUE:
        raise SipParseError("the INFO body contains no DTMF digit")
    duration_text = fields.get("duration", "")[:9]
    duration_ms = min(int(duration_text), _MAX_DURATION_MS) if duration_text.isdecimal() else 0
    return SignalledDigit(_DIGITS_BY_VALUE[value], duration_ms / 1000)


def _parse_fields(text: str) -> dict[str | None, str]:
    """Return the first value of each `name=value` field. Spaces or `_FIELD_SEPARATOR` separate the fields."""
    fields: dict[str | None, str] = {}
    for segment in _FIELD_SEPARATOR.split(text):
        for match in _FIELD.finditer(segment.strip()):
            if match[0]:
                fields.setdefault(match["name"], match["value"].strip('"'))
    return fields


def _parse_event_body(body: bytes) -> SignalledDigit | None:
    if len(body) < EVENT_PAYLOAD.size:
        raise SipParseError(
            f"an {_EVENT_CONTENT_TYPE} body needs {EVENT_PAYLOAD.size} bytes, got {len(body)}"
        )
    code, flags, duration_samples = EVENT_PAYLOAD.unpack_from(body)
    if code >= len(DTMF_DIGITS):
        return None
    return SignalledDigit(DTMF_DIGITS[code], duration_samples / RATE, ended=bool(flags & EVENT_END_FLAG))
