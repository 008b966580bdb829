"""The neural acoustic model: a causal time-delay neural network (TDNN) over whole-word HMM states.

Each unit set has its own output layer, whose columns are silence, filler, and the states of each
pronunciation. The network outputs a step's scores DELAY_STEPS steps later, which gives it right context.
"""

import zlib

import numpy as np

from ivrasv.errors import InputError
from ivrasv.kernels.filterbank import FilterBank, FilterStream, MaxNormalisedProjection, OnlineMeanNormaliser
from ivrasv.kernels.tdnn import TdnnLayer, TdnnStream
from ivrasv.speech.acoustic.base import StreamingScorer, TextCheckThresholds, load_arrays
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import Frames, get_filter_bank
from ivrasv.speech.grammar import FILLER, SILENCE, HmmTopology
from ivrasv.speech.pack import LanguagePack

MODEL_FILENAME = "segmenter-neural.npz"
BAND_COUNT = 32
STRIDE = 2  # frames per step
DELAY_STEPS = 6
STATES_PER_PRONUNCIATION = 6
FIRST_UNIT_COLUMN = 2

# The middle states are repeated, which gives a word a minimum duration of 180 ms.
_STATE_OFFSETS = (0, 1, 1, 2, 2, 3, 3, 4, 5)
_MIN_FILLER_STEPS = 4


def get_tdnn_filter_bank() -> FilterBank:
    return get_filter_bank(BAND_COUNT, low_hz=120, high_hz=3800)


def create_tdnn_normaliser(mean_spectrum: Frames) -> OnlineMeanNormaliser:
    """Return a normaliser that starts at the level of very quiet speech.

    Its peak level decays by 2 dB per second, so that it recovers from a loud click.
    """
    return OnlineMeanNormaliser(mean_spectrum, level=14, level_decay=0.005, prior_weight=60)


class TdnnAcousticModel:
    """The shared hidden layers, with the output layer of one unit set.

    Attributes:
        checksum: The CRC-32 of the model file. Embeddings are comparable only if it is equal.
    """

    stride = STRIDE
    lookahead = STRIDE * DELAY_STEPS
    thresholds = TextCheckThresholds(score_gap=50, omission_gap=22, token_cost=7)
    score_floor = -12.0
    filler_score = -3.0
    # Subtracted from the logits of silence and filler, whose priors in training far exceed any unit state's.
    prior_offsets = (1.5, 5.0)

    def __init__(self, pack: LanguagePack, unit_set: str) -> None:
        path = pack.directory / MODEL_FILENAME
        arrays = load_arrays(path)
        trained_pronunciations = arrays.get(f"{unit_set}.pronunciations", np.array([])).tolist()
        first_columns = {
            tuple(phonemes.split()): FIRST_UNIT_COLUMN + STATES_PER_PRONUNCIATION * index
            for index, phonemes in enumerate(trained_pronunciations)
        }
        chains = {
            unit: [
                [first_columns[pronunciation] + offset for offset in _STATE_OFFSETS]
                for pronunciation in pack.lexicon[unit]
                if pronunciation in first_columns
            ]
            for unit in pack.get_units(unit_set)
        }
        if untrained := [unit for unit in chains if not chains[unit]]:
            raise InputError(f'{path}: was not trained on "{untrained[0]}". Train it again.')

        self.checksum = zlib.crc32(path.read_bytes()).to_bytes(4)
        self.mean_spectrum = arrays["usual"]
        self.layers = [
            TdnnLayer(arrays[f"layer{index}.weights"], arrays[f"layer{index}.bias"], dilation)
            for index, dilation in enumerate(arrays["dilations"])
        ]
        bias = arrays[f"{unit_set}.bias"].astype(np.float32)
        bias[[SILENCE, FILLER]] -= self.prior_offsets
        floors = np.where(np.arange(len(bias)) == FILLER, self.filler_score, self.score_floor)
        self.output_layer = MaxNormalisedProjection(arrays[f"{unit_set}.weights"], bias, floors)
        zero_weights = np.zeros(FIRST_UNIT_COLUMN + STATES_PER_PRONUNCIATION * len(trained_pronunciations))
        self.topology = HmmTopology(
            chains,
            log_self_loop=zero_weights,
            log_exit=zero_weights,
            filler_chain=[FILLER] * _MIN_FILLER_STEPS,
            filler_cost=6,
            unit_cost=4,
            restart_cost=5,
        )

    def create_scorer(self) -> StreamingScorer:
        return _TdnnScorer(self)

    def compute_scores(self, samples: Samples) -> Frames:
        scorer = self.create_scorer()
        scorer.feed(samples)
        return scorer.finish(samples)

    def compute_scores_and_embeddings(self, samples: Samples) -> tuple[Frames, Frames]:
        """Return the result of `compute_scores`, and the middle layer's output for the same steps.

        The middle layer retains more of the speaker's pronunciation than the last one.
        """
        frames = create_tdnn_normaliser(self.mean_spectrum).feed(get_tdnn_filter_bank()(samples))
        steps = frames[: len(frames) - len(frames) % STRIDE].reshape(-1, STRIDE * BAND_COUNT)
        middle_index = len(self.layers) // 2
        embeddings = TdnnStream(self.layers[:middle_index]).feed(
            np.concatenate((steps, _build_right_context(frames)))
        )
        hidden = TdnnStream(self.layers[middle_index:]).feed(embeddings)
        return self.output_layer(hidden[DELAY_STEPS:]), embeddings[DELAY_STEPS:]


def _build_right_context(frames: Frames) -> Frames:
    """Return DELAY_STEPS steps of the utterance's quietest `frames`, which flush the network."""
    quietest_frames = frames[frames.sum(1).argsort()[: STRIDE * DELAY_STEPS]]
    return np.resize(quietest_frames, (DELAY_STEPS, STRIDE * BAND_COUNT))


class _TdnnScorer:
    def __init__(self, model: TdnnAcousticModel) -> None:
        self._model = model
        self._filter_stream = FilterStream(get_tdnn_filter_bank())
        self._normaliser = create_tdnn_normaliser(model.mean_spectrum)
        self._network = TdnnStream(model.layers)
        self._pending_frames = np.empty((0, BAND_COUNT), np.float32)  # an incomplete step
        self._steps_to_skip = DELAY_STEPS
        self._score_chunks: list[Frames] = []
        self._frame_chunks = [self._pending_frames]

    def feed(self, samples: Samples) -> Frames:
        frames = self._normaliser.feed(self._filter_stream.feed(samples))
        self._frame_chunks.append(frames)
        if len(self._pending_frames) or len(frames) % STRIDE:
            frames = np.concatenate((self._pending_frames, frames))
            frames, self._pending_frames = np.split(frames, [len(frames) - len(frames) % STRIDE])
        hidden = self._network.feed(frames.reshape(-1, STRIDE * BAND_COUNT))
        scores = self._model.output_layer(hidden[self._steps_to_skip :])
        self._score_chunks.append(scores)
        self._steps_to_skip = max(self._steps_to_skip - len(hidden), 0)
        return scores

    def finish(self, samples: Samples) -> Frames:
        hidden = self._network.feed(_build_right_context(np.concatenate(self._frame_chunks)))
        return np.concatenate((*self._score_chunks, self._model.output_layer(hidden[self._steps_to_skip :])))
