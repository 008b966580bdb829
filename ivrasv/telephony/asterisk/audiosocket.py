"""Asterisk's AudioSocket protocol. Each TCP message is a type byte, a 16-bit length and a payload."""

import asyncio
import struct
import uuid
from collections.abc import Callable, Iterator

import structlog

from ivrasv.common.net import HostPort
from ivrasv.kernels.playout import PlayoutBuffer
from ivrasv.outcome import Outcome
from ivrasv.telephony.admission import AdmissionController
from ivrasv.telephony.asterisk.format_check import BYTES_PER_SAMPLE, AudioFormatChecker
from ivrasv.telephony.clip import DECODERS, Codec
from ivrasv.telephony.dtmf import DtmfReceiver, SignalledDigit
from ivrasv.telephony.dtmf_events import DTMF_DIGITS
from ivrasv.telephony.leg import CallInfo, CallLeg, HangupCause
from ivrasv.telephony.pacer import Pacer

_log = structlog.get_logger()

TYPE_HANGUP = 0x00
TYPE_UUID = 0x01
TYPE_DTMF = 0x03
TYPE_AUDIO = 0x10
TYPE_ERROR = 0xFF
UUID_TIMEOUT_SECONDS = 5

_WIDEBAND_AUDIO_TYPES = range(0x11, 0x19)  # 12 to 192 kHz
_HEADER = struct.Struct("!BH")
_UUID_BYTES = 16
# This is two seconds of audio, in addition to the kernel's send buffer.
_MAX_WRITE_BUFFER_BYTES = 32000
_READ_SIZE_BYTES = 16384


def pack_message(message_type: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(message_type, len(payload)) + payload


class MessageParser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the type and payload of each message that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            message_type, payload_length = _HEADER.unpack_from(self._buffer)
            message_length = _HEADER.size + payload_length
            if len(self._buffer) < message_length:
                return
            payload = bytes(self._buffer[_HEADER.size : message_length])
            del self._buffer[:message_length]
            yield message_type, payload


class AudioSocketLeg(CallLeg):
    """A call leg that writes AudioSocket messages to `transport`. `media_timeout` is in seconds."""

    def __init__(
        self,
        call: CallInfo,
        transport: asyncio.WriteTransport,
        time: Callable[[], float],
        media_timeout: float,
    ) -> None:
        super().__init__(call, Codec.SLIN)
        self.stats.codec = Codec.SLIN.value
        self._transport = transport
        self._time = time
        self._media_timeout = media_timeout
        self._last_audio_time = time()
        self._playout = PlayoutBuffer(time())
        self._dtmf = DtmfReceiver()
        self._format_checker = AudioFormatChecker()

    @property
    def position(self) -> int:
        return self._playout.get_position(self._time())

    def handle_message(self, message_type: int, payload: bytes) -> None:
        """Handle a message from the peer. Unknown types are ignored."""
        if message_type == TYPE_AUDIO:
            self._last_audio_time = self._time()
            self.stats.packets += 1
            sample_count = len(payload) // BYTES_PER_SAMPLE
            whole_samples = payload[: sample_count * BYTES_PER_SAMPLE]
            self._playout.add(DECODERS[Codec.SLIN], whole_samples, sample_count, self._last_audio_time)
            if reason := self._format_checker.check_payload(payload, self._last_audio_time):
                self._reject_media(reason)
        elif message_type in _WIDEBAND_AUDIO_TYPES:
            self._reject_media(f"message type {message_type:#x} has a sample rate above 8 kHz")
        elif message_type == TYPE_DTMF and len(payload) == 1 and chr(payload[0]) in DTMF_DIGITS:
            self.poll_input(self._time())  # Tones in the buffered audio precede this digit.
            self._dtmf.handle_signal(SignalledDigit(chr(payload[0])), self._time())
        elif message_type in (TYPE_HANGUP, TYPE_ERROR):
            self.abort_call(HangupCause.HUNG_UP)

    def get_frame_sender(self) -> Callable[[], None]:
        return self._send_frame

    def poll_input(self, now: float) -> None:
        samples = self._playout.read_samples(now)
        if samples is not None:
            self._dtmf.feed_audio(samples, now)
        self._dispatch_input(samples, self._dtmf.pop_digits())
        if now - self._last_audio_time > self._media_timeout:
            self.interrupt_call(HangupCause.MEDIA_TIMEOUT)

    def _reject_media(self, reason: str) -> None:
        if not (self.ended or self._interrupted):
            _log.warning("bad-media", call_id=self.call.id, why=f"{reason}. Dial AudioSocket with c(slin).")
            self.interrupt_call(HangupCause.BAD_MEDIA)

    def _send_frame(self) -> None:
        # Silence is sent too, because Asterisk hangs up after two idle seconds. Each message is a single
        # write, because Asterisk cannot read a partial frame.
        frame = self._player.read_frame()
        if self._transport.get_write_buffer_size() > _MAX_WRITE_BUFFER_BYTES:
            self.abort_call(HangupCause.PEER_LOST)
        elif not self.ended:
            self._write_message(pack_message(TYPE_AUDIO, frame))

    def _release(self, outcome: Outcome | None) -> None:
        # AudioSocket cannot carry `outcome`. The dialplan fetches it over FastAGI.
        self._write_message(pack_message(TYPE_HANGUP))
        self._transport.close()

    def _write_message(self, message: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(message)


class AudioSocketServer:
    """Runs one call per connection. The UUID in the first message is the call's ticket."""

    def __init__(
        self, admission: AdmissionController, pacer: Pacer, on_call: Callable[[CallLeg], None]
    ) -> None:
        self._admission = admission
        self._pacer = pacer
        self._on_call = on_call

    async def handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: HostPort
    ) -> None:
        async with asyncio.timeout(UUID_TIMEOUT_SECONDS):
            header = await reader.readexactly(_HEADER.size)
            uuid_bytes = await reader.readexactly(_UUID_BYTES)
        capacity_error = self._admission.check_capacity(peer.host)
        if capacity_error or header != _HEADER.pack(TYPE_UUID, _UUID_BYTES):
            reason = capacity_error or "the first message is not an AudioSocket UUID"
            self._admission.log_rejection(peer.host, reason, over_capacity=bool(capacity_error))
            writer.write(pack_message(TYPE_HANGUP))
            return
        call = CallInfo("audiosocket", peer.host, own_pbx=True, ticket=str(uuid.UUID(bytes=uuid_bytes)))
        loop = asyncio.get_running_loop()
        leg = AudioSocketLeg(call, writer.transport, loop.time, self._admission.settings.media_timeout)
        self._pacer.add_leg(leg)
        self._on_call(leg)
        parser = MessageParser()
        try:
            while not leg.ended and (data := await reader.read(_READ_SIZE_BYTES)):
                for message_type, payload in parser.feed(data):
                    leg.handle_message(message_type, payload)
                if len(data) == _READ_SIZE_BYTES:
                    await asyncio.sleep(0)  # A read from a full buffer does not yield to the event loop.
        finally:
            leg.abort_call(HangupCause.HUNG_UP)
