import kaldi_native_fbank as kaldi
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.kernels.filterbank import FilterStream, OnlineMeanNormaliser, append_deltas
from ivrasv.speech.features import compute_log_mel, compute_mfcc, get_filter_bank

TONE = 0.2 * np.sin(np.arange(4000) * 0.3) + 0.05
AUDIO = (np.random.default_rng(0).normal(0, 0.02, 4000) + TONE).astype(np.float32)


def compute_kaldi_features(options, extractor, band_count, low_hz, high_hz):
    frame, mel = options.frame_opts, options.mel_opts
    frame.samp_freq, frame.dither, frame.frame_length_ms, frame.window_type = 8000, 0, 25.6, "hamming"
    mel.num_bins, mel.low_freq, mel.high_freq = band_count, low_hz, high_hz
    options.use_energy = False
    online = extractor(options)
    online.accept_waveform(8000, AUDIO * 32768)
    return np.array([online.get_frame(index) for index in range(online.num_frames_ready)])


@pytest.mark.parametrize("bank", [(24, 300, 3400), (64, 60, 3900)])
def test_log_mel_matches_kaldi(bank):
    expected = compute_kaldi_features(kaldi.FbankOptions(), kaldi.OnlineFbank, *bank)
    np.testing.assert_allclose(compute_log_mel(AUDIO, *bank), expected, atol=2e-3)


def test_mfcc_matches_kaldi():
    expected = compute_kaldi_features(kaldi.MfccOptions(), kaldi.OnlineMfcc, 24, 300, 3400)
    np.testing.assert_allclose(compute_mfcc(AUDIO)[:, :13], expected, atol=5e-3)


def test_deltas_of_parabola_equal_its_derivatives():
    time = np.arange(20, dtype=np.float32)[:, None]
    np.testing.assert_allclose(
        append_deltas(time**2)[4:-4], np.hstack((time**2, 2 * time, 0 * time + 2))[4:-4]
    )


@pytest.mark.parametrize(("sample_count", "frame_count"), [(0, 0), (203, 0), (204, 1), (283, 1), (284, 2)])
def test_mfcc_incomplete_frame_is_dropped(sample_count, frame_count):
    assert compute_mfcc(AUDIO[:sample_count]).shape == (frame_count, 39)


def create_normaliser():
    return OnlineMeanNormaliser(np.zeros(24, np.float32), level=0, level_decay=0.01, prior_weight=10)


@given(st.lists(st.integers(0, len(AUDIO)), max_size=40))
def test_filter_stream_chunked_input_matches_whole_input(split_indices):
    stream, normaliser = FilterStream(get_filter_bank()), create_normaliser()
    chunks = [normaliser.feed(stream.feed(chunk)) for chunk in np.split(AUDIO, sorted(split_indices))]
    assert np.array_equal(np.concatenate(chunks), create_normaliser().feed(compute_log_mel(AUDIO)))


def test_normaliser_removes_gain_and_most_spectral_tilt():
    energies = compute_log_mel(AUDIO)
    normalised, tilt = create_normaliser().feed(energies), np.linspace(-2, 2, 24, dtype=np.float32)
    np.testing.assert_allclose(create_normaliser().feed(energies + 3), normalised, atol=1e-4)
    assert np.abs(create_normaliser().feed(energies + tilt) - normalised)[-1].max() < 0.5
