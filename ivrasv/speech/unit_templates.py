"""Speaker adaptation of acoustic scores, from the speaker's own enrolment.

A speaker-independent model repeats its errors for one speaker, such as "two" recognised as "zero". The
templates are a linear discriminant (LDA) over the HMM states that the speaker enrolled, in the space of the
acoustic model's embeddings.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ivrasv.speech.features import Frames
from ivrasv.speech.grammar import FILLER, StateIndices

# The weight of a scaled identity matrix in the within-state covariance, which has few steps per dimension.
_COVARIANCE_SHRINKAGE = 0.5
# The log score that corresponds to a cosine similarity of 1.
_SIMILARITY_WEIGHT = 15.0
# Lower similarities carry no evidence, so speech that resembles no template keeps its scores.
_MIN_SIMILARITY = 0.15
_UNIT_COLUMNS = slice(FILLER + 1, None)
_EPSILON = 1e-6
_STORED_DTYPE = np.dtype("<f2")


@dataclass(frozen=True, eq=False, repr=False)
class UnitTemplates:
    """An affine map from an embedding to its approximate cosine similarity with each enrolled state.

    `parameters` has shape (dimensions + 1, columns), and its last row is the bias. A column is zero unless
    it is a unit state that occurs in the enrolment.
    """

    parameters: Frames

    @classmethod
    def fit(cls, embeddings: Frames, columns: StateIndices, column_count: int) -> Self:
        """Fit `embeddings` (steps, dimensions), which are aligned to the score `columns` (steps,)."""
        dimension_count = embeddings.shape[1]
        is_unit = columns > FILLER
        if not is_unit.any():
            return cls(np.zeros((dimension_count + 1, column_count), np.float32))
        mean = embeddings[is_unit].mean(0, np.float64)
        centred = embeddings[is_unit] - mean
        occupancy = np.eye(column_count)[columns[is_unit]]
        state_means = occupancy.T @ centred / np.maximum(occupancy.sum(0), 1)[:, None]
        residuals = centred - occupancy @ state_means
        covariance = residuals.T @ residuals / len(residuals)
        ridge = _COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + _EPSILON
        precision = np.linalg.inv((1 - _COVARIANCE_SHRINKAGE) * covariance + ridge * np.eye(dimension_count))

        # The Mahalanobis norm of a step is replaced by its root mean square, which keeps the map affine.
        weights = precision @ state_means.T
        state_norms = np.sqrt((weights * state_means.T).sum(0))
        step_norm = np.sqrt((centred @ precision * centred).sum(1).mean())
        weights /= state_norms * step_norm + _EPSILON
        return cls(np.vstack((weights, -mean @ weights)).astype(np.float32))

    @classmethod
    def from_bytes(cls, content: bytes, column_count: int) -> Self:
        return cls(np.frombuffer(content, _STORED_DTYPE).reshape(-1, column_count).astype(np.float32))

    def to_bytes(self) -> bytes:
        return self.parameters.astype(_STORED_DTYPE).tobytes()

    def adapt_scores(self, scores: Frames, embeddings: Frames) -> Frames:
        """Return `scores` (steps, columns) with the unit states reranked by similarity.

        Each step keeps its maximum over the unit states, so the templates cannot turn silence or a filler
        into a unit.
        """
        parameters = self.parameters[:, _UNIT_COLUMNS]
        similarities = np.maximum(embeddings @ parameters[:-1] + parameters[-1], _MIN_SIMILARITY)
        adapted_scores = scores.copy()
        unit_scores = adapted_scores[:, _UNIT_COLUMNS]
        best_scores = unit_scores.max(1, keepdims=True)
        # The similarities are meaningless outside units, where `best_scores` is low.
        unit_scores += _SIMILARITY_WEIGHT * np.exp(best_scores / 2) * similarities
        unit_scores += best_scores - unit_scores.max(1, keepdims=True)
        return adapted_scores
