"""Client and world word HMMs, as in the explicit-segmentation paper."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ivrasv.speech.answer import Answer
from ivrasv.speech.hmm import Hmm, HmmBank, HmmEstimator, compute_statistics, map_adapt_means
from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import Expert, Place, Scorer, Take, group_by_unit
from ivrasv.voice.registry import load_component

# A unit's training data is subsampled to at most this many takes.
_MAX_WORLD_TAKES = 1500


class WorldHmmExpert(Expert):
    """The base class of experts whose world model is a speaker-independent left-to-right HMM per unit.

    An observation is a token's frames, with shape (frames, features).
    """

    def __init__(
        self,
        place: Place,
        features: str,
        states_per_phoneme: int,
        gaussian_count: int,
        estimator: HmmEstimator,
    ) -> None:
        super().__init__(place)
        self.signature = f"{features} {states_per_phoneme} {gaussian_count}"
        self._compute_features = load_component("features", features)
        self._states_per_phoneme = states_per_phoneme
        self._gaussian_count = gaussian_count
        self._estimator = estimator
        self._world_hmms: dict[str, Hmm] = {}

    def observe(self, answer: Answer) -> list[Array]:
        frames = self._compute_features(answer)
        return [frames[token.start : token.end].astype(np.float16) for token in answer.tokens]

    def learn(self, voices: Sequence[Sequence[Take]]) -> Tree:
        world = {}
        for unit, observations in group_by_unit(take for takes in voices for take in takes).items():
            stride = len(observations) // _MAX_WORLD_TAKES + 1
            sequences = [frames.astype(np.float32) for frames in observations[::stride]]
            state_count = self._states_per_phoneme * len(self.place.pack.lexicon[unit][0])
            world[unit] = _serialise_hmm(self._estimator.train(sequences, state_count, self._gaussian_count))
        return world

    def load(self, world: Tree) -> None:
        self._world_hmms = {unit: Hmm.from_arrays(arrays) for unit, arrays in world.items()}


class WordHmmExpert(WorldHmmExpert):
    """Scores a token by its client-to-world log-likelihood ratio per frame, over the same frames for both.

    The keyword arguments are recipe options: docs/recipes.md describes them.
    """

    def __init__(
        self,
        place: Place,
        *,
        features: str = "mean-subtracted",
        training: Literal["map", "ml"] = "map",
        states_a_phoneme: Annotated[int, Field(ge=1, le=5)] = 2,
        gaussians: Annotated[int, Field(ge=1, le=64)] = 2,
        relevance: Annotated[float, Field(gt=0)] = 6.0,
        variance_floor: Annotated[float, Field(gt=0)] = 0.005,
        world_variance_floor: Annotated[float, Field(ge=0)] = 0.6,
        probability_floor: Annotated[float, Field(ge=0, lt=0.5)] = 1e-4,
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    ) -> None:
        estimator = HmmEstimator(variance_floor, probability_floor, momentum)
        super().__init__(place, features, states_a_phoneme, gaussians, estimator)
        self._training_method = training
        self._relevance = relevance
        self._world_variance_floor = world_variance_floor

    def enrol(self, takes: Sequence[Take]) -> Tree:
        if self._training_method == "map":
            return self.adapt({}, takes)
        return {
            unit: self._train_maximum_likelihood(self._world_hmms[unit], observations)
            for unit, observations in group_by_unit(takes).items()
        }

    def adapt(self, parameters: Tree, takes: Sequence[Take]) -> Tree:
        """Apply MAP adaptation to the means. Occupation counts are stored, so updates are incremental."""
        adapted_parameters = dict(parameters)
        for unit, observations in group_by_unit(takes).items():
            unit_parameters = parameters.get(unit, {})
            prior = self._build_client_hmm(unit, unit_parameters)
            # A maximum-likelihood client's Gaussians do not correspond to the world's, so it aligns itself.
            aligner = prior if "variances" in unit_parameters else self._world_hmms[unit]
            statistics = compute_statistics(aligner, observations)
            prior_counts = unit_parameters.get("counts", np.zeros_like(statistics.counts))
            client = map_adapt_means(prior, statistics, (self._relevance + prior_counts)[..., None])
            adapted_parameters[unit] = unit_parameters | {
                "means": client.means.astype(np.float16),
                "counts": (prior_counts + statistics.counts).astype(np.float32),
            }
        return adapted_parameters

    def has_unit(self, parameters: Tree, unit: str) -> bool:
        return unit in parameters

    def scorer(self, speakers: Sequence[Tree]) -> Scorer:
        @cache
        def build_bank(unit: str) -> tuple[list[int], HmmBank]:
            """Return the speakers that enrolled `unit`, and a bank of the world HMM followed by theirs."""
            speaker_indices = [
                index for index, speaker in enumerate(speakers) if self.has_unit(speaker, unit)
            ]
            clients = [self._build_client_hmm(unit, speakers[index][unit]) for index in speaker_indices]
            return speaker_indices, HmmBank([self._world_hmms[unit], *clients])

        def score_takes(takes: Sequence[Take]) -> Array:
            scores = np.full((len(speakers), len(takes)), np.nan)
            for take_index, (unit, frames) in enumerate(takes):
                speaker_indices, bank = build_bank(unit)
                log_likelihoods = bank.score(frames)
                scores[speaker_indices, take_index] = (log_likelihoods[1:] - log_likelihoods[0]) / len(frames)
            return scores

        return score_takes

    def _build_client_hmm(self, unit: str, unit_parameters: Tree) -> Hmm:
        """Return the client's HMM. Parameters that the client does not store come from the world model."""
        return Hmm.from_arrays(self._world_hmms[unit].to_arrays() | unit_parameters)

    def _train_maximum_likelihood(self, world_hmm: Hmm, observations: Sequence[Array]) -> Tree:
        # A few takes underestimate the variances, so a fraction of the world's mean variance is the floor.
        world_variances = world_hmm.variances.mean(axis=(0, 1))
        floor = np.maximum(self._estimator.variance_floor, self._world_variance_floor * world_variances)
        sequences = [frames.astype(np.float32) for frames in observations]
        estimator = replace(self._estimator, variance_floor=floor)
        client = estimator.train(sequences, world_hmm.state_count, self._gaussian_count)
        counts = compute_statistics(client, sequences).counts
        return _serialise_hmm(client) | {"counts": counts.astype(np.float32)}


def _serialise_hmm(hmm: Hmm) -> Tree:
    return {name: array.astype(np.float32) for name, array in hmm.to_arrays().items()}
