import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ivrasv.kernels import g711
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.energy import make_silence
from tests.support.clips import detect_clip_names, load_prompt_templates

CLIPS = load_prompt_templates().prompts.clips


def concatenate_clips(names):
    segments = [segment for name in names for segment in (make_silence(0.16), CLIPS[name])]
    return np.concatenate([*segments, make_silence(1)])


@pytest.mark.parametrize("loss_rate", [0, 0.05, 0.2])
def test_detector_with_alaw_packet_loss_detects_every_clip(loss_rate):
    audio = g711.decode_alaw(g711.encode_alaw(concatenate_clips(CLIPS)))
    packets = audio[: len(audio) // 160 * 160].reshape(-1, 160)
    packets[np.random.default_rng(0).random(len(packets)) < loss_rate] = 0
    assert detect_clip_names(packets.ravel()) == list(CLIPS)


@settings(max_examples=20)
@given(st.lists(st.sampled_from("0123456789bdeptv"), max_size=6), st.integers(80, 20_000))
def test_detector_with_any_chunk_size_detects_same_clips(names, chunk_size):
    assert detect_clip_names(concatenate_clips(names), chunk_size) == names


def test_detector_with_other_audio_detects_nothing():
    speech = RecordedVoice.load_bundled("john").render_text(tuple("0123456789"))
    noise = np.random.default_rng(0).normal(0, 0.05, 16_000).astype(np.float32)
    assert detect_clip_names(np.concatenate([speech, noise])) == []
