"""The base class of experts that represent speakers and tokens as vectors, and score by cosine."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import CohortIndex, Expert, Scorer, Take


class VectorExpert(Expert):
    @abstractmethod
    def compute_templates(self, parameters: Tree, units: Sequence[str]) -> Array:
        """Return the speaker's expected vector for each unit, with shape (units, dimensions).

        The row of a unit that the speaker has no template for is zero.
        """

    @abstractmethod
    def project_takes(self, takes: Sequence[Take]) -> Array:
        """Return each take as a unit vector in the space of the templates."""

    @abstractmethod
    def build_cohort_index(self, members: Sequence[Tree], units: Sequence[str]) -> CohortIndex: ...

    def scorer(self, speakers: Sequence[Tree]) -> Scorer:
        def score_takes(takes: Sequence[Take]) -> Array:
            projections = self.project_takes(takes)
            return np.array([self.score_projections(speaker, takes, projections) for speaker in speakers])

        return score_takes

    def score_projections(self, parameters: Tree, takes: Sequence[Take], projections: Array) -> Array:
        """Return the cosine of each take with the template of its unit, or NaN if there is no template."""
        units, unit_indices = np.unique([take.unit for take in takes], return_inverse=True)
        templates = l2_normalise(self.compute_templates(parameters, units.tolist()))
        cosines = (projections @ templates.T)[np.arange(len(takes)), unit_indices]
        has_template = np.take(templates.any(axis=1), unit_indices)
        return np.asarray(np.where(has_template, cosines, np.nan))


def l2_normalise(vectors: Array) -> Array:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    return np.asarray(vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-9))
