"""The cohort: the other speakers that scores are normalised against and units are ranked against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ivrasv.voice.confusion_matrix import Impostor, UnitScoreStatistics
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.normalisers import Normaliser

# The limit on local members, which bounds the cost of a call and of an enrolment.
MAX_COHORT_SIZE = 200


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """An immutable set of speakers and the data derived from them. Each mapping is keyed by expert name."""

    local_members: Sequence[SpeakerModel]  # The deployment's speakers.
    bundled_members: Sequence[SpeakerModel]  # The background's speakers.
    normalisers: Mapping[str, Normaliser]
    population_statistics: Mapping[str, UnitScoreStatistics]  # Pooled over all members.
    impostors: Mapping[str, Sequence[Impostor]]  # In the order of `members`.

    @property
    def members(self) -> list[SpeakerModel]:
        return [*self.local_members, *self.bundled_members]
