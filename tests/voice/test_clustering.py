import numpy as np
import pytest

from ivrasv.voice.clustering import cluster_speakers
from ivrasv.voice.experts.vectors import l2_normalise
from ivrasv.voice.model import encode_voiceprint

DIMENSION_COUNT = 1024


def make_voiceprints(speaker_indices, token_count, rng):
    """Return voiceprints whose noise variance is inversely proportional to `token_count`."""
    means = rng.normal(size=(max(speaker_indices) + 1, DIMENSION_COUNT))[speaker_indices]
    vectors = means + rng.normal(size=means.shape) * np.sqrt(5 / token_count)
    return [encode_voiceprint(vector) for vector in l2_normalise(vectors.astype(np.float32))]


@pytest.mark.parametrize(("token_count", "recording_count"), [(5, 1), (5, 3), (3, 2), (1, 10)])
@pytest.mark.parametrize("speaker_count", [1, 2, 5])
def test_cluster_speakers_recovers_shuffled_speakers(speaker_count, token_count, recording_count):
    rng = np.random.default_rng(0)
    speaker_indices = rng.permutation(np.repeat(np.arange(speaker_count), recording_count))
    texts = [(str(index),) * token_count for index in range(len(speaker_indices))]

    clusters = cluster_speakers(make_voiceprints(speaker_indices, token_count, rng), texts)

    expected = [np.flatnonzero(speaker_indices == index).tolist() for index in range(speaker_count)]
    assert clusters == sorted(expected)


def test_single_words_of_different_speakers_form_no_cluster():
    voiceprints = make_voiceprints([0, 1, 2], 1, np.random.default_rng(0))
    assert cluster_speakers(voiceprints, [("1",), ("2",), ("3",)]) == []


def test_empty_voiceprint_is_in_no_cluster():
    voiceprints = [b"", *make_voiceprints([0, 0], 5, np.random.default_rng(0))]
    assert cluster_speakers(voiceprints, [tuple("12345")] * 3) == [[1, 2]]
