"""Trains monophone GMM-HMMs from a flat start, and force-aligns transcribed recordings with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ivrasv.common.progress import ProgressTracker
from ivrasv.speech.acoustic.gmm import (
    NOISE_STATE_COUNT,
    STATES_PER_PHONEME,
    PhonemeHmms,
    compute_normalised_mfcc,
)
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import Frames, compute_log_mel
from ivrasv.speech.grammar import SILENCE, Grammar, HmmTopology, build_sequence_grammar
from ivrasv.speech.hmm import (
    Hmm,
    HmmEstimator,
    SufficientStatistics,
    create_flat_start_hmm,
    split_components,
)
from ivrasv.speech.lexicon import Lexicon, Pronunciation
from ivrasv.speech.vocabulary import UnitSequence

COMPONENTS_PER_STATE = 7
FRAMES_PER_ITERATION = 300_000
# The utterances of a corpus with the lowest alignment scores are probably mislabelled or truncated.
DISCARD_FRACTION = 0.008

_VARIANCE_FLOOR_FRACTION = 0.02  # of the global variance
_NOISE_SELF_LOOP_PROBABILITY = 0.9
_DITHER_AMPLITUDE = np.float32(0.004)  # peak to peak, relative to the signal's peak


@dataclass(frozen=True, eq=False)
class TranscribedUtterance:
    samples: Samples
    text: UnitSequence
    speaker: str
    corpus: str


@dataclass(frozen=True)
class AlignedWord:
    """A word that occupies the frames from `start` up to, but not including, `end`."""

    pronunciation: Pronunciation
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Alignment:
    """The forced alignment of one utterance.

    Attributes:
        states: The phoneme state of each frame, shape (frames,).
        score: The log-likelihood per speech frame, relative to the best state of each frame. It is at most 0.
    """

    utterance: TranscribedUtterance
    states: NDArray[np.int32]
    words: list[AlignedWord]
    score: float


def compute_mean_spectrum(log_mels: Sequence[Frames]) -> Frames:
    """Return the level-normalised mean of `log_mels`, weighting frames by amplitude, shape (bands,)."""
    spectra = []
    for log_mel in log_mels:
        levels = log_mel.mean(1, keepdims=True)
        weights = np.exp((levels - levels.max())[:, 0] / 2)
        spectra.append(np.average(log_mel - levels, 0, weights))
    return np.asarray(np.mean(spectra, 0), np.float32)


def create_estimator(frames: Frames) -> HmmEstimator:
    """Return an estimator whose variance floor is proportional to the variance of `frames`."""
    return HmmEstimator(_VARIANCE_FLOOR_FRACTION * frames.var(0, np.float64) + 1e-6)


class ForcedAligner:
    def __init__(
        self, utterances: Sequence[TranscribedUtterance], lexicon: Lexicon, rng: np.random.Generator
    ) -> None:
        self._utterances = utterances
        self._rng = rng
        self._lexicon = {word: lexicon[word] for utterance in utterances for word in utterance.text}
        pronunciations = [variant for variants in self._lexicon.values() for variant in variants]
        phonemes = tuple(sorted({phoneme for pronunciation in pronunciations for phoneme in pronunciation}))

        log_mels = [compute_log_mel(_add_dither(utterance.samples, rng)) for utterance in utterances]
        mean_spectrum = compute_mean_spectrum(log_mels)
        self._features = [compute_normalised_mfcc(log_mel, mean_spectrum) for log_mel in log_mels]

        sampled_frames = np.concatenate([self._features[index] for index in self._sample_utterance_indices()])
        self._estimator = create_estimator(sampled_frames)
        state_count = NOISE_STATE_COUNT + STATES_PER_PHONEME * len(phonemes)
        initial_hmm = self._create_initial_hmm(sampled_frames, state_count)
        self.phoneme_hmms = PhonemeHmms(phonemes, initial_hmm, mean_spectrum)
        self._state_chains = {
            word: [self.phoneme_hmms.get_state_chain(variant) for variant in variants]
            for word, variants in self._lexicon.items()
        }

    def train_hmms(self, track_progress: ProgressTracker) -> None:
        """Run Baum-Welch at each mixture size, and twice at size 1 to converge from the flat start."""
        component_counts = [1, *range(1, COMPONENTS_PER_STATE + 1)]
        for component_count in track_progress(component_counts, "Training phoneme HMMs"):
            hmm = split_components(self.phoneme_hmms.hmm, component_count)
            hmm = self._estimator.run_baum_welch(hmm, self._accumulate_statistics)
            self.phoneme_hmms = replace(self.phoneme_hmms, hmm=hmm)

    def align_utterances(self, track_progress: ProgressTracker) -> list[Alignment]:
        """Return the alignments, without the lowest-scoring `DISCARD_FRACTION` of each corpus."""
        alignments_by_corpus: dict[str, list[Alignment]] = {}
        for index in track_progress(range(len(self._utterances)), "Aligning"):
            if alignment := self._align_utterance(self._utterances[index], self._features[index]):
                alignments_by_corpus.setdefault(alignment.utterance.corpus, []).append(alignment)
        retained_alignments = []
        for alignments in alignments_by_corpus.values():
            alignments.sort(key=lambda alignment: alignment.score)
            retained_alignments += alignments[int(DISCARD_FRACTION * len(alignments)) :]
        return retained_alignments

    def _create_initial_hmm(self, frames: Frames, state_count: int) -> Hmm:
        """Initialise the noise states from the quietest quarter of `frames`, and phonemes from the rest."""
        frames_by_energy = frames[frames[:, 0].argsort()]
        noise_frame_count = len(frames) // 4
        variance_floor = self._estimator.variance_floor
        noise_hmm = create_flat_start_hmm(frames_by_energy[:noise_frame_count], 1, variance_floor)
        hmm = create_flat_start_hmm(frames_by_energy[noise_frame_count:], state_count, variance_floor)
        hmm.means[:NOISE_STATE_COUNT] = noise_hmm.means
        hmm.variances[:NOISE_STATE_COUNT] = noise_hmm.variances
        hmm.self_loop_probabilities[:NOISE_STATE_COUNT] = _NOISE_SELF_LOOP_PROBABILITY
        return hmm

    def _sample_utterance_indices(self) -> NDArray[np.int64]:
        """Return a random subset of the utterances with about `FRAMES_PER_ITERATION` frames in total."""
        indices = self._rng.permutation(len(self._features))
        cumulative_frame_counts = np.cumsum([len(self._features[index]) for index in indices])
        return indices[: np.searchsorted(cumulative_frame_counts, FRAMES_PER_ITERATION) + 1]

    def _build_grammar(self, hmm: Hmm, text: UnitSequence) -> Grammar:
        self_loops = hmm.self_loop_probabilities
        topology = HmmTopology(self._state_chains, np.log(self_loops), np.log1p(-self_loops))
        return build_sequence_grammar(topology, [[word] for word in text])

    def _accumulate_statistics(self, hmm: Hmm) -> SufficientStatistics:
        """Run the E-step on a random subset of the utterances."""
        statistics = SufficientStatistics.create_empty(hmm)
        get_graph = cache(lambda text: self._build_grammar(hmm, text).graph)
        for index in self._sample_utterance_indices():
            statistics.accumulate(hmm, self._features[index], get_graph(self._utterances[index].text))
        return statistics

    def _align_utterance(self, utterance: TranscribedUtterance, frames: Frames) -> Alignment | None:
        hmm = self.phoneme_hmms.hmm
        log_likelihoods = hmm.gmms.compute_log_likelihoods(frames)
        path = self._build_grammar(hmm, utterance.text).decode(log_likelihoods)
        if not path.exists:
            return None
        words = [
            AlignedWord(self._lexicon[span.unit][span.variant], span.start, span.end) for span in path.spans
        ]
        states = path.get_columns()
        score = (path.score - log_likelihoods.max(1).sum()) / np.count_nonzero(states != SILENCE)
        return Alignment(utterance, states, words, float(score))


def _add_dither(samples: Samples, rng: np.random.Generator) -> Samples:
    """Add low-level noise, so that word boundaries exclude sounds too weak for a telephone to transmit."""
    noise = rng.random(len(samples), np.float32) - np.float32(0.5)
    return np.asarray(samples + noise * np.abs(samples).max() * _DITHER_AMPLITUDE, np.float32)
