"""A call leg for a browser's microphone: AudioSocket's audio and DTMF messages, plus captions."""

import asyncio
from collections.abc import Callable
from typing import Any

from ivrasv.daemon.call_runner import CallRunner
from ivrasv.dialog.prompts import PROMPT_IDS
from ivrasv.services.enrolment import EnrolmentSession
from ivrasv.telephony.asterisk import audiosocket
from ivrasv.telephony.asterisk.audiosocket import AudioSocketLeg
from ivrasv.telephony.clip import FRAME_SAMPLES, AudioClip
from ivrasv.telephony.leg import CallInfo, HangupCause
from ivrasv.web.dashboard.gateway import HANG_UP, MICROPHONE_LOST, ClientMessage, ServerMessage

_AUDIO_HEADER_BYTES = len(audiosocket.pack_message(audiosocket.TYPE_AUDIO))
_FRAME_BYTES = 2 * FRAME_SAMPLES


class QueueTransport(asyncio.WriteTransport):
    """Passes messages from the daemon's event loop to the HTTP server's.

    Create it and read `queue` on the HTTP server's loop. None in the queue marks the end of the call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.queue: asyncio.Queue[ServerMessage | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def put_message(self, message: ServerMessage | None) -> None:
        if not self.is_closing():
            self._loop.call_soon_threadsafe(self.queue.put_nowait, message)

    def write(self, data: Any) -> None:
        if data[0] == audiosocket.TYPE_AUDIO:
            self.put_message(data[_AUDIO_HEADER_BYTES:])

    def get_write_buffer_size(self) -> int:
        return self.queue.qsize() * _FRAME_BYTES

    def is_closing(self) -> bool:
        return self._loop.is_closed()

    def close(self) -> None:
        self.put_message(None)


class BrowserLeg(AudioSocketLeg):
    """An AudioSocket leg whose messages travel over the dashboard's WebSocket.

    Attributes:
        runner: The runner of this leg's call, from which the leg reads the state and progress that it sends.
    """

    def __init__(
        self, call: CallInfo, transport: QueueTransport, clock: Callable[[], float], media_timeout: float
    ) -> None:
        super().__init__(call, transport, clock, media_timeout)
        self._queue_transport = transport
        self.runner: CallRunner | None = None
        self._state = "busy"
        self._last_caption_kind: str | None = None
        self._text_count = 0

    def handle_client_message(self, message: ClientMessage) -> None:
        if isinstance(message, bytes):
            self.handle_message(audiosocket.TYPE_AUDIO, message)
        elif message == MICROPHONE_LOST:
            self.abort_call(HangupCause.NO_MEDIA)
        else:
            message_type = audiosocket.TYPE_HANGUP if message == HANG_UP else audiosocket.TYPE_DTMF
            self.handle_message(message_type, message.encode())

    def play(self, *clips: AudioClip) -> None:
        super().play(*clips)
        self._last_caption_kind = None

    def _send_frame(self) -> None:
        """Send the next frame, and a caption if it is the first frame of a clip.

        An earlier caption would let the user read ahead and speak over the prompt.
        """
        super()._send_frame()
        if clip := self._current_clip:
            self._state = "prompt"
            if clip.name and self._player.offset == _FRAME_BYTES:
                self._send_caption(clip)
        elif (state := self._get_waiting_state()) != self._state and not self.ended:
            self._state = state
            self._queue_transport.put_message({"kind": state})

    def _send_caption(self, clip: AudioClip) -> None:
        """Send the caption of `clip`. `is_first` marks the start of a playback, which clears the last one."""
        kind = "sentence" if clip.name in PROMPT_IDS else "unit"
        self._queue_transport.put_message(
            {
                "kind": kind,
                "name": clip.name,
                "wording": clip.text,
                "is_first": self._last_caption_kind is None,
                "progress": self._get_enrolment_progress(),
            }
        )
        self._last_caption_kind = kind

    def _get_waiting_state(self) -> str:
        """Return what the call waits for while nothing plays: a job, a spoken answer or a DTMF digit."""
        if self._last_caption_kind is None or (self.runner and self.runner.has_pending_job):
            return "busy"
        return "answer" if self._last_caption_kind == "unit" else "choice"

    def _get_enrolment_progress(self) -> dict[str, int] | None:
        """Return the numbers of answered and of all enrolment texts, or None in any other call."""
        session = self.runner.backend.session if self.runner else None
        if not isinstance(session, EnrolmentSession) or session.outcome:
            return None
        pending_count = len(session.pending_texts)
        self._text_count = max(self._text_count, pending_count)
        return {"completed_count": self._text_count - pending_count, "total_count": self._text_count}
