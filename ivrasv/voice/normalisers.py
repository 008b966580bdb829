"""Score normalisation, which makes an expert's token scores comparable across speakers and channels."""

from collections.abc import Mapping, Sequence

import numpy as np

from ivrasv.voice.arrays import Array
from ivrasv.voice.experts.expert import Expert, Take
from ivrasv.voice.model import ExpertModel

type MemberModels = Mapping[str, ExpertModel]  # By speaker model id.


class Normaliser:
    """The base class, which returns the expert's scores unchanged.

    One instance is built for each expert and cohort, and threads share it. `local_members` are the
    deployment's speakers, and `bundled_members` are the background's.
    """

    # True if `score_with_spread` measures the spread ratio.
    measures_spread = False

    def __init__(
        self, expert: Expert, local_members: MemberModels, bundled_members: MemberModels, units: Sequence[str]
    ) -> None:
        self.expert = expert
        self.units = units

    def scores(self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array) -> Array:
        """Return the score of each take against the claimed speaker's `model`, with shape (takes,).

        The scores will be averaged with `weights`, which sum to 1. `claimed_id` may be a key of
        `local_members`.
        """
        return np.asarray(self.expert.scorer([model.parameters])(takes)[0])

    def score_with_spread(
        self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array
    ) -> tuple[Array, float]:
        """Return the result of `scores`, and the logarithm of the spread ratio, which is 0 unless measured.

        The ratio is the spread of the answer's scores against the cohort, divided by the spread of the
        members' scores against each other.
        """
        return self.scores(claimed_id, model, takes, weights), 0.0


class ZNormaliser(Normaliser):
    """Z-norm, with the impostor statistics in the speaker's row of the confusion matrix.

    One threshold on the result is equivalent to a speaker- and text-dependent threshold on the raw scores.
    """

    def scores(self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array) -> Array:
        unit_indices = [self.units.index(take.unit) for take in takes]
        impostor = model.score_statistics.impostor
        centred_scores = super().scores(claimed_id, model, takes, weights) - impostor.mean[unit_indices]
        return np.asarray(centred_scores / (weights @ impostor.compute_std()[unit_indices]))


class TopCohortNormaliser(Normaliser):
    """Subtracts from each token the mean score of the members that score highest on the whole answer."""

    MEMBER_COUNT = 16
    TOP_COUNT = 4

    def __init__(
        self, expert: Expert, local_members: MemberModels, bundled_members: MemberModels, units: Sequence[str]
    ) -> None:
        super().__init__(expert, local_members, bundled_members, units)
        members = [*local_members.items(), *bundled_members.items()][: self.MEMBER_COUNT]
        self._member_ids = np.array([model_id for model_id, _ in members])
        self._score_members = expert.scorer([model.parameters for _, model in members])

    def scores(self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array) -> Array:
        # Where a member has not enrolled a unit, the world model substitutes for it and scores 0.
        member_scores = np.nan_to_num(self._score_members(takes))[self._member_ids != claimed_id]
        top_scores = member_scores[np.argsort(member_scores @ weights)[-self.TOP_COUNT :]]
        return np.asarray(super().scores(claimed_id, model, takes, weights) - top_scores.mean(axis=0))
