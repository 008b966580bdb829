"""SRTP (RFC 3711) with SDES key exchange (RFC 4568)."""

import base64
import math
import re
import secrets
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import pylibsrtp
from pylibsrtp import Policy, Session


class _CryptoSuite(NamedTuple):
    profile: int
    key_bytes: int
    """The combined length of the master key and salt."""


DEFAULT_SUITE = "AES_CM_128_HMAC_SHA1_80"
_SUITES = {
    DEFAULT_SUITE: _CryptoSuite(Policy.SRTP_PROFILE_AES128_CM_SHA1_80, 30),
    "AES_CM_128_HMAC_SHA1_32": _CryptoSuite(Policy.SRTP_PROFILE_AES128_CM_SHA1_32, 30),
    "AEAD_AES_128_GCM": _CryptoSuite(Policy.SRTP_PROFILE_AEAD_AES_128_GCM, 28),
    "AEAD_AES_256_GCM": _CryptoSuite(Policy.SRTP_PROFILE_AEAD_AES_256_GCM, 44),
}
# libsrtp keeps every SSRC that it has authenticated, and searches them linearly for each packet.
MAX_SSRC_COUNT = 256
_SEQUENCE_MODULUS = 1 << 16
# A step of less than half the modulus makes libsrtp estimate the rollover counter correctly.
_INDEX_STEP = _SEQUENCE_MODULUS // 4
# An hour of 10 ms packets, the longest call, rolls over six times. A higher index is not carried over.
_MAX_CARRIED_INDEX = 8 * _SEQUENCE_MODULUS
_UNENCRYPTED_SRTCP = "UNENCRYPTED_SRTCP"
# This matches one key with an optional lifetime. It does not match an MKI, or a session parameter that
# changes the protection of the audio (RFC 4568 §6.3).
_CRYPTO_ATTRIBUTE = re.compile(
    r"\s*(\d{1,9})\s+(\w+)\s+inline:([A-Z0-9+/]{,64})=*(?:\|[0-9^]+)?"
    rf"(?:\s++(?:WSH=\d++|FEC_ORDER=\w++|-\S++|({_UNENCRYPTED_SRTCP})))*\s*",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class CryptoAttribute:
    """An SDP `a=crypto` attribute. `key` encrypts the packets that the attribute's author sends."""

    tag: str
    suite: str
    key: bytes = field(repr=False)
    unencrypted_srtcp: bool = False
    """RTCP is not implemented, but an answer must repeat this parameter (RFC 4568 §5.1.2)."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Parse the attribute's value. Return None if it is invalid or unsupported."""
        match = _CRYPTO_ATTRIBUTE.fullmatch(text)
        if not match:
            return None
        tag, suite, base64_key, unencrypted_srtcp = match.groups()
        suite = suite.upper()
        if suite not in _SUITES or len(base64_key) != math.ceil(_SUITES[suite].key_bytes * 8 / 6):
            return None
        return cls(tag, suite, base64.b64decode(base64_key + "=="), bool(unencrypted_srtcp))

    @classmethod
    def generate(cls, tag: str = "1", suite: str = DEFAULT_SUITE) -> Self:
        """Return an attribute with a random key."""
        return cls(tag, suite, secrets.token_bytes(_SUITES[suite].key_bytes))

    def create_answer(self, local_crypto: CryptoAttribute | None) -> Self:
        """Return the answer to this attribute. It reuses the current key, so a re-INVITE loses no audio."""
        if not local_crypto or local_crypto.suite != self.suite:
            local_crypto = self.generate(self.tag, self.suite)
        return replace(self, key=local_crypto.key)

    def __str__(self) -> str:
        text = f"{self.tag} {self.suite} inline:{base64.b64encode(self.key).decode()}"
        return f"{text} {_UNENCRYPTED_SRTCP}" if self.unencrypted_srtcp else text


class SrtpContext:
    """The SRTP state of one direction of one call, under one key.

    `previous` is the receiving context of the key that `crypto` replaces. RFC 3711 §3.3.1 requires a source
    to keep its rollover counter when the key changes, but Asterisk and others reset it. Both are tried
    until the source's first authentic packet shows which applies.
    """

    def __init__(
        self, crypto: CryptoAttribute, *, sending: bool, previous: SrtpContext | None = None
    ) -> None:
        self.key = crypto.key
        self.suite = crypto.suite
        self._session = _create_session(crypto, sending=sending)
        # A packet index is the rollover counter * 2**16 + the sequence number. All keys are SSRCs.
        self._highest_indices: dict[bytes, int] = {}
        self._last_ssrc_and_index: tuple[bytes, int] | None = (
            previous._last_ssrc_and_index if previous else None
        )
        self._carried_sessions: dict[bytes, Session] = {}
        self._unconfirmed_indices: dict[bytes, int] = {}
        if self._last_ssrc_and_index:
            ssrc, index = self._last_ssrc_and_index
            if index < _MAX_CARRIED_INDEX:
                self._unconfirmed_indices[ssrc] = index
                self._carried_sessions[ssrc] = _create_session_at_index(crypto, ssrc, index)

    def protect(self, packet: bytes) -> bytes:
        return bytes(self._session.protect(packet))

    def unprotect(self, data: bytes) -> bytes:
        """Return the RTP packet, or b"" if it is forged, corrupt, replayed or beyond MAX_SSRC_COUNT."""
        ssrc = data[8:12]
        if len(self._highest_indices) >= MAX_SSRC_COUNT and ssrc not in self._highest_indices:
            return b""
        packet = _try_unprotect(self._carried_sessions.get(ssrc, self._session), data)
        if ssrc in self._unconfirmed_indices:
            if packet:  # The source kept its rollover counter.
                self._highest_indices[ssrc] = self._unconfirmed_indices.pop(ssrc)
            elif packet := _try_unprotect(self._session, data):  # The source reset it.
                del self._unconfirmed_indices[ssrc], self._carried_sessions[ssrc]
        if packet:
            sequence = int.from_bytes(data[2:4])
            index = self._highest_indices.get(ssrc, sequence)
            forward_distance = (sequence - index) % _SEQUENCE_MODULUS
            if forward_distance < _SEQUENCE_MODULUS // 2:
                index += forward_distance
            self._highest_indices[ssrc] = index
            self._last_ssrc_and_index = ssrc, index
        return packet


def _create_session(crypto: CryptoAttribute, *, sending: bool) -> Session:
    ssrc_type = Policy.SSRC_ANY_OUTBOUND if sending else Policy.SSRC_ANY_INBOUND
    return Session(Policy(crypto.key, ssrc_type, srtp_profile=_SUITES[crypto.suite].profile))


def _try_unprotect(session: Session, data: bytes) -> bytes:
    try:
        return bytes(session.unprotect(data))
    except pylibsrtp.Error, ValueError:
        return b""


def _create_session_at_index(crypto: CryptoAttribute, ssrc: bytes, index: int) -> Session:
    """Return a receiving session whose highest packet index for `ssrc` is `index`.

    pylibsrtp cannot set a rollover counter, so the session is advanced with empty local packets.
    """
    sending_session = _create_session(crypto, sending=True)
    receiving_session = _create_session(crypto, sending=False)
    for packet_index in range(index % _INDEX_STEP, index + 1, _INDEX_STEP):
        sequence = packet_index % _SEQUENCE_MODULUS
        rtp_header = b"\x80\0" + sequence.to_bytes(2) + bytes(4) + ssrc
        receiving_session.unprotect(sending_session.protect(rtp_header))
    return receiving_session
