from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from ivrasv.datasets.augmentation import (
    CODEC_PROBABILITIES,
    ChannelSampler,
    compute_active_level,
    join_words,
    transcode,
)
from ivrasv.errors import InputError
from tests.support.speakers import make_speaker

WORDS = [word.samples for word in make_speaker("john").words[::10]]
SPEECH, _ = join_words(WORDS, np.random.default_rng(0))
FADE_SAMPLES = 120


@given(st.integers(0, 2**32))
def test_channel_with_any_seed_outputs_same_length_at_requested_level(seed):
    rng = np.random.default_rng(seed)
    # The low-bit-rate codecs attenuate by a few decibels.
    channel = replace(ChannelSampler().sample_mixed(rng), codec="ULAW")

    received = channel.apply(SPEECH, rng)

    assert (received.shape, received.dtype) == (SPEECH.shape, np.float32)
    assert 20 * np.log10(compute_active_level(received)) == pytest.approx(channel.level_db, abs=4)


def test_channel_sampler_load_without_audio_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="must both contain audio files, got 0 and 0"):
        ChannelSampler.load(tmp_path)


@pytest.mark.parametrize("codec", CODEC_PROBABILITIES)
def test_transcode_with_each_codec_distorts_without_delay(codec):
    decoded = transcode(SPEECH, codec)

    assert not np.array_equal(decoded, SPEECH)
    assert signal.correlate(decoded, SPEECH).argmax() == len(SPEECH) - 1


@given(st.integers(0, 2**32))
def test_join_words_with_any_seed_returns_exact_spans(seed):
    speech, spans = join_words(WORDS, np.random.default_rng(seed))

    for word, (start, end) in zip(WORDS, spans, strict=True):
        assert np.array_equal(
            speech[start + FADE_SAMPLES : end - FADE_SAMPLES], word[FADE_SAMPLES:-FADE_SAMPLES]
        )
        speech[start:end] = 0
    assert not speech.any()
