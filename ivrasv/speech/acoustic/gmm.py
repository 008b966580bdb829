"""The segmentation paper's acoustic model: monophone GMM-HMMs on MFCCs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ivrasv.errors import InputError
from ivrasv.kernels.filterbank import FilterStream, OnlineMeanNormaliser, append_deltas
from ivrasv.speech.acoustic.base import StreamingScorer, TextCheckThresholds, load_arrays, save_arrays
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import MFCC_COUNT, Frames, compute_log_mel, get_dct, get_filter_bank
from ivrasv.speech.grammar import FILLER, SILENCE, HmmTopology
from ivrasv.speech.hmm import Hmm
from ivrasv.speech.lexicon import Pronunciation
from ivrasv.speech.pack import LanguagePack

MODEL_FILENAME = "segmenter-gaussian.npz"
STATES_PER_PHONEME = 3
NOISE_STATE_COUNT = 6  # The states for silence and noise precede the phoneme states.

# Initial peak levels, in mean log energy. A stream starts at the peak of a typical call. A complete
# utterance starts lower, because the first pass finds its peak.
_STREAMING_INITIAL_LEVEL = 19.0
_BATCH_INITIAL_LEVEL = 12.0
_NORMALISER_PRIOR_FRAMES = 40
_DELTA_CONTEXT_FRAMES = 4  # on each side, for deltas and delta-deltas together
_MIN_FILLER_STEPS = 8


def compute_normalised_mfcc(log_mel: Frames, mean_spectrum: Frames) -> Frames:
    """Return MFCCs with shape (frames, 39), with the utterance's gain and frequency response removed."""
    normaliser = OnlineMeanNormaliser(
        mean_spectrum, level=_BATCH_INITIAL_LEVEL, level_decay=0, prior_weight=_NORMALISER_PRIOR_FRAMES
    )
    normaliser.feed(log_mel)  # The first pass only estimates the channel.
    return append_deltas(get_dct()(normaliser.feed(log_mel)))


@dataclass(frozen=True, eq=False)
class PhonemeHmms:
    """The trained states of all phonemes, stored as one `Hmm`."""

    phonemes: tuple[str, ...]
    hmm: Hmm
    mean_spectrum: Frames  # shape (bands,): the mean spectral shape of the training speech

    def get_state_chain(self, pronunciation: Pronunciation) -> list[int]:
        """Return the indices of the states of `pronunciation`, in order."""
        return [
            NOISE_STATE_COUNT + STATES_PER_PHONEME * self.phonemes.index(phoneme) + offset
            for phoneme in pronunciation
            for offset in range(STATES_PER_PHONEME)
        ]

    def save(self, directory: Path) -> None:
        parameters = {name: array.astype(np.float32) for name, array in self.hmm.to_arrays().items()}
        arrays = {"phonemes": self.phonemes, "usual": self.mean_spectrum, **parameters}
        save_arrays(directory / MODEL_FILENAME, arrays)

    @classmethod
    def load(cls, directory: Path) -> Self:
        arrays = load_arrays(directory / MODEL_FILENAME)
        return cls(tuple(arrays["phonemes"].tolist()), Hmm.from_arrays(arrays), arrays["usual"])


class GmmAcousticModel:
    """Scores the noise states and the phoneme states that one unit set uses."""

    stride = 1
    lookahead = _DELTA_CONTEXT_FRAMES
    thresholds = TextCheckThresholds(score_gap=52, omission_gap=45, token_cost=8)
    score_floor = -20.0  # prevents one outlying frame from deciding a word
    silence_bonus = 1.0  # prevents fricatives from extending over background noise
    filler_score = -6.0

    def __init__(self, pack: LanguagePack, unit_set: str) -> None:
        phoneme_hmms = PhonemeHmms.load(pack.directory)
        lexicon = {unit: pack.lexicon[unit] for unit in pack.get_units(unit_set)}
        pronunciations = {pronunciation for variants in lexicon.values() for pronunciation in variants}
        used_phonemes = {phoneme for pronunciation in pronunciations for phoneme in pronunciation}
        if untrained := sorted(used_phonemes - set(phoneme_hmms.phonemes)):
            raise InputError(f'{pack.directory}: the lexicon uses "{untrained[0]}", which was not trained.')

        state_chains = {
            pronunciation: phoneme_hmms.get_state_chain(pronunciation) for pronunciation in pronunciations
        }
        used_states = sorted(set(range(NOISE_STATE_COUNT)).union(*state_chains.values()))
        column_chains = {
            unit: [[used_states.index(state) for state in state_chains[variant]] for variant in variants]
            for unit, variants in lexicon.items()
        }
        self.mean_spectrum = phoneme_hmms.mean_spectrum
        self.hmm = phoneme_hmms.hmm.select_states(used_states)
        self_loop_probabilities = self.hmm.self_loop_probabilities.copy()
        self_loop_probabilities[FILLER] = self_loop_probabilities[SILENCE]
        self.topology = HmmTopology(
            column_chains,
            log_self_loop=np.log(self_loop_probabilities),
            log_exit=np.log1p(-self_loop_probabilities),
            filler_chain=[FILLER] * _MIN_FILLER_STEPS,
            filler_cost=20,
            unit_cost=40,
            restart_cost=20,
        )

    def create_scorer(self) -> StreamingScorer:
        return _GmmScorer(self)

    def compute_scores(self, samples: Samples) -> Frames:
        return self.score_frames(compute_normalised_mfcc(compute_log_mel(samples), self.mean_spectrum))

    def score_frames(self, frames: Frames) -> Frames:
        """Return the scores of normalised MFCCs, with shape (frames, columns)."""
        scores = self.hmm.gmms.compute_log_likelihoods(frames)
        scores -= scores.max(1, keepdims=True)
        scores[:, SILENCE] = np.minimum(scores[:, :NOISE_STATE_COUNT].max(1) + self.silence_bonus, 0)
        scores[:, FILLER] = self.filler_score
        return np.maximum(scores, self.score_floor, out=scores)


class _GmmScorer:
    """Streams scores from a running channel estimate, and rescores the whole utterance at its end."""

    def __init__(self, model: GmmAcousticModel) -> None:
        self._model = model
        self._filter_stream = FilterStream(get_filter_bank())
        self._normaliser = OnlineMeanNormaliser(
            model.mean_spectrum,
            level=_STREAMING_INITIAL_LEVEL,
            level_decay=0,
            prior_weight=_NORMALISER_PRIOR_FRAMES,
        )
        self._buffered_mfcc = np.empty((0, MFCC_COUNT), np.float32)
        self._context_count = 0  # the leading buffered frames, which have already been scored

    def feed(self, samples: Samples) -> Frames:
        new_mfcc = get_dct()(self._normaliser.feed(self._filter_stream.feed(samples)))
        mfcc = np.concatenate((self._buffered_mfcc, new_mfcc))
        end = max(len(mfcc) - _DELTA_CONTEXT_FRAMES, self._context_count)
        complete_frames = append_deltas(mfcc)[self._context_count : end]
        self._context_count = min(end, _DELTA_CONTEXT_FRAMES)
        self._buffered_mfcc = mfcc[end - self._context_count :]
        return self._model.score_frames(complete_frames)

    def finish(self, samples: Samples) -> Frames:
        return self._model.compute_scores(samples)
