"""Groups recordings by speaker, with average-linkage agglomerative clustering of their voiceprints."""

from collections.abc import Sequence

import numpy as np

from ivrasv.voice.arrays import Array
from ivrasv.voice.model import decode_voiceprints
from ivrasv.voice.passwords import MIN_PASSWORD_LENGTH

# Two voiceprints of one speaker, from n tokens each, have a cosine of about n / (n + this count).
_HALF_COSINE_TOKEN_COUNT = 5
# A similarity is a cosine divided by that expected value: about 1 for one speaker, and 0.2 for two.
_MIN_MERGE_SIMILARITY = 0.6
# The similarity of one word is noisy, so a word that is left over joins a cluster at this lower value.
_MIN_ASSIGNMENT_SIMILARITY = 0.3
# A cluster of isolated words that is smaller than this often arises by chance within one speaker.
_MIN_CLUSTER_WORD_COUNT = 5
# The expected cosine of two recordings of one isolated word, which share their content too.
_SAME_WORD_COSINE = 0.7


def cluster_speakers(voiceprints: Sequence[bytes], texts: Sequence[Sequence[str]]) -> list[list[int]]:
    """Return the indices of each speaker's recordings. `voiceprints` and `texts` have one item per recording.

    An isolated word that resembles no speaker is in no cluster, nor is a recording with an empty voiceprint.
    """
    indices = [index for index, voiceprint in enumerate(voiceprints) if voiceprint]
    if not indices:
        return []
    token_counts = np.array([len(texts[index]) for index in indices])
    is_word = token_counts < MIN_PASSWORD_LENGTH
    is_same_word = (
        np.array([[texts[row] == texts[column] for column in indices] for row in indices]) & is_word
    )
    reliabilities = np.sqrt(token_counts / (token_counts + _HALF_COSINE_TOKEN_COUNT))
    expected_cosines = np.outer(reliabilities, reliabilities)
    vectors = decode_voiceprints(voiceprints)
    similarities = vectors @ vectors.T / np.where(is_same_word, _SAME_WORD_COSINE, expected_cosines)
    weights = expected_cosines**2

    clusters = _merge_clusters(similarities, weights)
    if len(clusters) > 1:
        clusters = _assign_small_clusters(clusters, is_word, similarities, weights)
    return sorted(sorted(indices[member] for member in cluster) for cluster in clusters)


def _merge_clusters(similarities: Array, weights: Array) -> list[list[int]]:
    """Merge the two clusters of highest weighted mean similarity, until that is below the minimum.

    Both arrays have the shape (recordings, recordings).
    """
    clusters = {index: [index] for index in range(len(weights))}
    similarity_sums = similarities * weights
    weight_sums = weights.copy()
    np.fill_diagonal(similarity_sums, -np.inf)
    while True:
        means = similarity_sums / weight_sums
        kept_index, merged_index = divmod(int(means.argmax()), len(means))
        if means[kept_index, merged_index] < _MIN_MERGE_SIMILARITY:
            return list(clusters.values())
        clusters[kept_index] += clusters.pop(merged_index)
        for sums in similarity_sums, weight_sums:
            sums[kept_index] += sums[merged_index]
            sums[:, kept_index] += sums[:, merged_index]
        similarity_sums[merged_index] = similarity_sums[:, merged_index] = -np.inf


def _assign_small_clusters(
    clusters: list[list[int]], is_word: Array, similarities: Array, weights: Array
) -> list[list[int]]:
    """Add each cluster of a few isolated words to the most similar of the other clusters, or drop it."""
    speakers = [
        cluster
        for cluster in clusters
        if len(cluster) >= _MIN_CLUSTER_WORD_COUNT or not is_word[cluster].all()
    ]
    extended_speakers = [list(speaker) for speaker in speakers]
    for cluster in clusters:
        if speakers and cluster not in speakers:
            blocks = [np.ix_(cluster, speaker) for speaker in speakers]
            means = [np.average(similarities[block], weights=weights[block]) for block in blocks]
            if max(means) >= _MIN_ASSIGNMENT_SIMILARITY:
                extended_speakers[int(np.argmax(means))] += cluster
    return extended_speakers
