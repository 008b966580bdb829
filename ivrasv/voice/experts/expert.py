"""The expert interface, which built-in experts and plug-ins implement. See docs/plugins.md."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ivrasv.speech.answer import Answer
from ivrasv.speech.pack import LanguagePack
from ivrasv.voice.arrays import Array, Tree


class Take(NamedTuple):
    """The features that one expert extracted from one token."""

    unit: str
    observation: Array


# Scores takes against several speakers. The result has the shape (speakers, takes), with NaN for no score.
Scorer = Callable[[Sequence[Take]], Array]


@dataclass(frozen=True)
class Place:
    """The locations from which an expert loads its files."""

    pack: LanguagePack
    recipe_directory: Path


class CosineScores(NamedTuple):
    """Cosine similarities for the text of one answer. The claimed speaker has index 0."""

    speakers: Array  # (speakers, speakers)
    tokens: Array  # (speakers, tokens). `tokens @ token_weights` is each speaker's cosine with the answer.
    token_weights: Array  # (tokens,)
    is_enrolled: Array  # (speakers, tokens): whether the speaker enrolled the token's unit.


# Takes each member's similarity to the claimed speaker, and returns the indices of the selected members.
type MemberSelector = Callable[[Array], Array]


class CohortIndex(Protocol):
    """The vectors of a cohort's members, arranged for the `neighbours` normaliser."""

    # The largest RMS partial correlation between speakers in any measured population.
    max_population_std: float
    # What the noise in one answer adds to that, in any population.
    answer_std: float

    def compute_similarity_matrix(self) -> Array:
        """Return the cosine of each pair of members over all units, with shape (members, members)."""

    def compute_cosines(
        self, claimed_parameters: Tree, select_members: MemberSelector, takes: Sequence[Take], weights: Array
    ) -> CosineScores:
        """Return the cosines among the claimed speaker, the selected members and an answer's `takes`."""


class Expert(ABC):
    """A model that scores tokens against speakers.

    A recipe constructs it as `Expert(place, **options)`, and then calls `load` with its world model.
    Threads share one instance. A subclass implements `observe`, `enrol` and `scorer`. The other methods
    are optional capabilities.
    """

    # False if all tokens of an answer get the same observation, which carries no information about units.
    ranks_units = True
    # True if the expert implements `compute_voiceprint`.
    supports_voiceprints = False
    # Identifies what `observe` and `learn` depend on. A background with another signature is rejected.
    signature = ""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.world: Tree = {}

    @abstractmethod
    def observe(self, answer: Answer) -> list[Array]:
        """Return the features of each token of `answer`. This must not depend on the world model."""

    def learn(self, voices: Sequence[Sequence[Take]]) -> Tree:
        """Train and return the world model. `voices` holds the takes of each training speaker."""
        return {}

    def load(self, world: Tree) -> None:
        """Install a world model that `learn` returned."""
        self.world = world

    @abstractmethod
    def enrol(self, takes: Sequence[Take]) -> Tree:
        """Return one speaker's parameters."""

    def adapt(self, parameters: Tree, takes: Sequence[Take]) -> Tree:
        """Return `parameters` updated with more of the speaker's takes, without modifying them."""
        return parameters

    @abstractmethod
    def scorer(self, speakers: Sequence[Tree]) -> Scorer:
        """Return a function that scores takes against the parameters of each of the `speakers`.

        A higher score is a better match. A score must not grow with the token's length.
        """

    def create_take(self, unit: str, observation: Array) -> Take:
        """Wrap an observation. An override can return a subclass of `Take` that carries derived features."""
        return Take(unit, observation)

    def has_unit(self, parameters: Tree, unit: str) -> bool:
        """Return whether the speaker's `parameters` can score `unit`."""
        return True

    def project_takes(self, takes: Sequence[Take]) -> Array:
        """Return the speaker-independent part of scoring, with shape (takes, dimensions).

        A cohort computes this once for its impostor samples, and passes it to `score_projections`.
        """
        return np.empty((len(takes), 0))

    def score_projections(self, parameters: Tree, takes: Sequence[Take], projections: Array) -> Array:
        """Return one speaker's score on each take, given the result of `project_takes`."""
        return np.asarray(self.scorer([parameters])(takes)[0])

    def compute_voiceprint(self, parameters: Tree) -> Array:
        """Return a text-independent unit vector for the speaker. Called only if `supports_voiceprints`."""
        raise NotImplementedError(f"{type(self).__name__} does not implement compute_voiceprint")

    def compute_embedding_norm(self, parameters: Tree) -> float:
        """Return the length of the voiceprint before it is normalised, or 1 if that is not defined."""
        return 1.0

    def build_cohort_index(self, members: Sequence[Tree], units: Sequence[str]) -> CohortIndex | None:
        """Return an index of the `members`' parameters, or None if the expert does not produce vectors."""
        return None


def group_by_unit(takes: Iterable[Take]) -> dict[str, list[Array]]:
    """Return the observations of each unit, in their original order."""
    observations = defaultdict(list)
    for unit, observation in takes:
        observations[unit].append(observation)
    return dict(observations)
