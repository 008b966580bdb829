"""Playback and pacing, independent of any protocol."""

import pytest

from ivrasv.telephony.clip import AudioClip, Codec
from ivrasv.telephony.leg import CallInfo, CallLeg
from ivrasv.telephony.pacer import MAX_POLL_INTERVAL_TICKS, Pacer
from tests.support.legs import RecordingLegListener, make_tone
from tests.support.waiting import async_wait_until


class StubLeg(CallLeg):
    position = 7

    def __init__(self):
        super().__init__(CallInfo("sip", "::1"), Codec.PCMU)
        self.frames = []
        self.frame_counts_at_poll = []

    def send_frame(self):
        self.frames.append(self._player.read_frame())
        return self.frames[-1]

    def renegotiate_codec(self, codec):
        self._change_codec(codec)

    def get_frame_sender(self):
        return self.send_frame

    def poll_input(self, now):
        self.frame_counts_at_poll.append(len(self.frames))

    def _release(self, outcome): ...


def test_playback_after_codec_change_keeps_its_offset():
    leg = StubLeg()
    listener = RecordingLegListener(leg)
    clip = AudioClip(make_tone(430, 0.06))
    leg.play(clip)
    assert leg.send_frame() == clip.encode(Codec.PCMU)[:160]

    leg.renegotiate_codec(Codec.PCMA)

    assert leg.send_frame() + leg.send_frame() == clip.encode(Codec.PCMA)[160:]
    assert listener.playback_end_indices == []
    assert leg.send_frame() == leg.send_frame() == AudioClip.create_silence(0.02).encode(Codec.PCMA)
    assert listener.playback_end_indices == [StubLeg.position]


@pytest.mark.parametrize(
    ("samples_needed", "interval_ticks"),
    [(0, 1), (160, 1), (161, 2), (640, 4), (8000, MAX_POLL_INTERVAL_TICKS)],
)
async def test_pacer_polls_when_needed_samples_are_due(samples_needed, interval_ticks):
    leg = StubLeg()
    leg.samples_needed = samples_needed
    pacer = Pacer(max_call_seconds=600)

    pacer.add_leg(leg)
    await async_wait_until(lambda: len(leg.frame_counts_at_poll) >= 3, 60)
    pacer.close()

    assert leg.frame_counts_at_poll[:3] == [1, 1 + interval_ticks, 1 + 2 * interval_ticks]
