"""The experiments' common setup: world models, cohorts, enrolments and callers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ivrasv.cli.progress import track
from ivrasv.datasets.augmentation import ChannelSampler, HandsetResponse, SimulatedChannel
from ivrasv.evaluation.trials import IMPOSTOR, OTHER_SEX, TARGET, Trial
from ivrasv.speech.answer import Answer
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.segmenter import Segmenter
from ivrasv.training.speaker.background import BackgroundTrainer
from ivrasv.training.speaker.simulation import (
    CorpusSpeaker,
    WordRecording,
    shuffle_into_sequences,
    simulate_answer,
)
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.background import Background
from ivrasv.voice.cohort import Cohort
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.passwords import ENROLMENT_REPETITIONS, ENROLMENT_TEXT_LENGTH
from ivrasv.voice.recipe import Recipe
from ivrasv.voice.verifier import Verifier

CLEAN = "clean"
CONDITIONS = CLEAN, "other-phone"
WORLD_UTTERANCE_COUNT = 1500
MIN_UNITS_PER_MEMBER = 5
MIN_RECORDINGS_PER_UNIT = 5

type EnrolledModels = dict[str, tuple[SpeakerModel, Cohort]]
type WordsByUnit = dict[str, list[WordRecording]]
type UnitRequirement = Sequence[str] | int
"""The units that an impostor must have recorded, or their minimum number."""


@dataclass(frozen=True)
class WorldModelSetup:
    pack: LanguagePack
    unit_set: str
    background: Background

    @classmethod
    def fit(
        cls,
        pack: LanguagePack,
        unit_set: str,
        speakers: Sequence[CorpusSpeaker],
        channel_sampler: ChannelSampler,
        mode: str = "txt",
    ) -> Self:
        ensemble = ExpertEnsemble(Recipe.load("paper", segmentation={"world": mode}), pack, unit_set)
        segmenter = Segmenter(pack, unit_set, "gaussian")
        trainer = BackgroundTrainer(ensemble, segmenter, channel_sampler, np.random.default_rng(0), track)
        return cls(pack, unit_set, trainer.train_background(speakers, WORLD_UTTERANCE_COUNT))

    def build_verifier(self, recipe_name: str = "paper", **overrides: Any) -> Verifier:
        ensemble = ExpertEnsemble(Recipe.load(recipe_name, **overrides), self.pack, self.unit_set)
        return Verifier(ensemble, self.background, None)


@dataclass(frozen=True)
class ClaimAttempt:
    """A claim by `caller` to be `member`.

    Attributes:
        words_by_unit: The caller's recordings of the member's units, excluding those used for enrolment.
    """

    member: CorpusSpeaker
    caller: CorpusSpeaker
    words_by_unit: WordsByUnit
    channel: SimulatedChannel
    channel_index: int

    @property
    def kind(self) -> str:
        if self.caller is self.member:
            return TARGET
        return IMPOSTOR if self.caller.sex == self.member.sex else OTHER_SEX

    def score_trial(self, verifier: Verifier, features: AnswerFeatures, models: EnrolledModels) -> Trial:
        llr = verifier.score(features, *models[self.member.name]).llr
        return Trial(
            -np.inf if llr is None else llr, self.kind, self.member.name, self.caller.name, self.member.sex
        )

    def simulate_answer(
        self, text: Sequence[str], segmenter: Segmenter, mode: str, rng: np.random.Generator
    ) -> Answer:
        words = [self.words_by_unit[unit][rng.integers(len(self.words_by_unit[unit]))] for unit in text]
        return simulate_answer(words, self.channel, segmenter, mode, rng)


@dataclass(frozen=True)
class ExperimentSetup:
    """Partitions the members into two deployments. An impostor is never in the claimed speaker's cohort."""

    speakers: Sequence[CorpusSpeaker]
    channel_sampler: ChannelSampler

    @cached_property
    def deployments(self) -> list[list[CorpusSpeaker]]:
        members = [
            speaker for speaker in self.speakers if len(_get_usable_units(speaker)) >= MIN_UNITS_PER_MEMBER
        ]
        members.sort(key=lambda member: (member.sex, member.name))
        return [members[::2], members[1::2]]

    @cached_property
    def members(self) -> list[CorpusSpeaker]:
        return [member for deployment in self.deployments for member in deployment]

    @cached_property
    def handset(self) -> HandsetResponse:
        return HandsetResponse.sample_random(np.random.default_rng(1))

    def simulate_enrolments(
        self, segmenter: Segmenter, mode: str = "txt", repetition_count: int = ENROLMENT_REPETITIONS
    ) -> dict[str, list[Answer]]:
        """Return each member's enrolment answers. The audio does not depend on `mode`."""
        answers = {}
        for seed, member in enumerate(self.members):
            rng = np.random.default_rng(seed)
            channel = self.channel_sampler.sample_clean(rng, self.handset)
            words_by_unit = member.group_by_unit()
            words = [
                word for unit in _get_usable_units(member) for word in words_by_unit[unit][:repetition_count]
            ]
            answers[member.name] = [
                simulate_answer(sequence, channel, segmenter, mode, rng)
                for sequence in shuffle_into_sequences(words, ENROLMENT_TEXT_LENGTH, rng)
            ]
        return answers

    def enrol_members(self, verifier: Verifier, enrolments: dict[str, list[Answer]]) -> EnrolledModels:
        enrolled_models: EnrolledModels = {}
        for deployment in self.deployments:
            models, cohort = verifier.rank_as_cohort(
                {member.name: verifier.build_unranked_model(enrolments[member.name]) for member in deployment}
            )
            enrolled_models |= {name: (model, cohort) for name, model in models.items()}
        return enrolled_models

    def sample_channel(self, condition: str, rng: np.random.Generator) -> SimulatedChannel:
        if condition == CLEAN:
            return self.channel_sampler.sample_clean(rng, self.handset)
        return self.channel_sampler.sample_degraded(rng)

    def generate_attempts(
        self,
        member: CorpusSpeaker,
        channels: Sequence[SimulatedChannel],
        requirements: Sequence[UnitRequirement],
        seed: int,
    ) -> Iterator[ClaimAttempt]:
        """For each channel, yield a target attempt, and an impostor of each sex who meets its requirement."""
        deployment = next(deployment for deployment in self.deployments if member in deployment)
        units = _get_usable_units(member)
        test_words = {unit: member.group_by_unit()[unit][ENROLMENT_REPETITIONS:] for unit in units}
        indices = np.random.default_rng(seed).permutation(len(self.speakers))
        impostor_queue = {
            speaker: {unit: words for unit, words in speaker.group_by_unit().items() if unit in units}
            for speaker in (self.speakers[index] for index in indices.tolist())
            if speaker not in deployment
        }
        sexes = sorted({speaker.sex for speaker in self.members})
        for channel_index, (channel, requirement) in enumerate(zip(channels, requirements, strict=True)):
            yield ClaimAttempt(member, member, test_words, channel, channel_index)
            for sex in sexes:
                eligible_impostors = (
                    speaker
                    for speaker, words in impostor_queue.items()
                    if speaker.sex == sex and _meets_requirement(words, requirement)
                )
                if impostor := next(eligible_impostors, None):
                    impostor_queue[impostor] = impostor_queue.pop(impostor)  # It moves to the end.
                    yield ClaimAttempt(member, impostor, impostor_queue[impostor], channel, channel_index)


def _get_usable_units(speaker: CorpusSpeaker) -> list[str]:
    return sorted(
        unit for unit, words in speaker.group_by_unit().items() if len(words) >= MIN_RECORDINGS_PER_UNIT
    )


def _meets_requirement(words_by_unit: WordsByUnit, requirement: UnitRequirement) -> bool:
    if isinstance(requirement, int):
        return len(words_by_unit) >= requirement
    return set(requirement) <= set(words_by_unit)
