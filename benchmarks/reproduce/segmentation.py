"""The segmentation paper's Figure 2, and a comparison of recipe options on the same answers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from benchmarks.reproduce.setup import (
    CONDITIONS,
    ClaimAttempt,
    EnrolledModels,
    ExperimentSetup,
    WorldModelSetup,
)
from ivrasv.cli.progress import track
from ivrasv.evaluation.trials import Trial
from ivrasv.speech.answer import Answer
from ivrasv.speech.segmenter import Segmenter
from ivrasv.voice.passwords import ENROLMENT_REPETITIONS
from ivrasv.voice.verifier import Verifier

PASSWORD_LENGTHS = (3, 4, 6, 8)
REPETITION_COUNTS = (1, 2, ENROLMENT_REPETITIONS)
REPETITION_SWEEP_LENGTHS = (4, 8)
OPTION_PASSWORD_LENGTH = 4
CHANNEL_COUNT = 12  # per member and password length; half of them are clean
_MIN_SHARED_UNITS = 4  # between an impostor and the claimed speaker

type SegmentationKey = tuple[str, int, int]
"""The name of a mode combination or recipe option, the password length, and the repetition count."""


class ModeCombination(NamedTuple):
    test: str
    enrolment: str
    world: str


MODE_COMBINATIONS = {
    "nwd/nwd": ModeCombination("nwd", "nwd", "nwd"),
    "nwd/man": ModeCombination("nwd", "nwd", "man"),
    "txt/txt": ModeCombination("txt", "txt", "txt"),
    "txt/man": ModeCombination("txt", "txt", "man"),
    "txt-man/man": ModeCombination("txt", "man", "man"),
    "man/man": ModeCombination("man", "man", "man"),
}


def _override_word_expert(**overrides: Any) -> dict[str, Any]:
    return {"experts": {"words": overrides}}


RECIPE_OPTIONS: dict[str, dict[str, Any]] = {
    "`paper`, unchanged": {},
    "Each token divided by its own length": {"combination": {"length": "token"}},
    "One outlier dropped": {"combination": {"drop_outliers": 1}},
    "Speaker-dependent thresholds from the matrix": _override_word_expert(normaliser="speaker"),
    "Normalised against the cohort": _override_word_expert(normaliser="cohort"),
    "Maximum likelihood, variances floored by the world's": _override_word_expert(options={"training": "ml"}),
    "The same with momentum 0.3": _override_word_expert(options={"training": "ml", "momentum": 0.3}),
    "The same with no probability floor": _override_word_expert(
        options={"training": "ml", "probability_floor": 0}
    ),
    "Maximum likelihood, variances floored at 0.005 only": _override_word_expert(
        options={"training": "ml", "world_variance_floor": 0}
    ),
}


@dataclass
class SegmentationResults:
    trials: dict[SegmentationKey, list[Trial]] = field(default_factory=lambda: defaultdict(list))
    nwd_correct: list[bool] = field(default_factory=list)  # for each token in mode nwd
    boundary_errors_frames: list[int] = field(default_factory=list)  # for each boundary in mode txt

    def record_segmentation(self, answers_by_mode: Mapping[str, Answer]) -> None:
        tokens = (answers_by_mode[mode].tokens for mode in ("man", "txt", "nwd"))
        for reference, aligned, recognised in zip(*tokens, strict=True):
            self.nwd_correct.append(recognised.unit == reference.unit)
            self.boundary_errors_frames += [
                abs(aligned.start - reference.start),
                abs(aligned.end - reference.end),
            ]


class _SystemUnderTest(NamedTuple):
    name: str
    repetition_count: int
    password_lengths: tuple[int, ...]
    test_mode: str
    verifier: Verifier
    models: EnrolledModels


def run_segmentation_experiment(
    setup: ExperimentSetup, worlds: Mapping[str, WorldModelSetup]
) -> SegmentationResults:
    """Score the same audio with every system. `worlds` is keyed by the mode that each was trained in."""
    systems = _build_systems(setup, worlds)
    extractor = systems[0].verifier
    results = SegmentationResults()
    rng = np.random.default_rng(2)
    for member in track(setup.members, "Testing segmentation modes"):
        for length in PASSWORD_LENGTHS:
            channels = [setup.sample_channel(CONDITIONS[index % 2], rng) for index in range(CHANNEL_COUNT)]
            requirements = [_MIN_SHARED_UNITS] * CHANNEL_COUNT
            for attempt in setup.generate_attempts(member, channels, requirements, int(rng.integers(2**32))):
                answers = _segment_in_each_mode(attempt, length, extractor.segmenter, rng)
                results.record_segmentation(answers)
                features = {mode: extractor.extract_features(answer) for mode, answer in answers.items()}
                for system in systems:
                    if length in system.password_lengths:
                        trial = attempt.score_trial(
                            system.verifier, features[system.test_mode], system.models
                        )
                        results.trials[system.name, length, system.repetition_count].append(trial)
    return results


def _build_systems(setup: ExperimentSetup, worlds: Mapping[str, WorldModelSetup]) -> list[_SystemUnderTest]:
    segmenter = worlds["txt"].build_verifier().segmenter
    enrolments = {
        (mode, count): setup.simulate_enrolments(segmenter, mode, count)
        for mode in worlds
        for count in REPETITION_COUNTS
    }
    systems = []
    for name, modes in track(list(MODE_COMBINATIONS.items()), "Enrolling in each mode"):
        verifier = worlds[modes.world].build_verifier(segmentation=modes._asdict())
        for count in REPETITION_COUNTS:
            lengths = PASSWORD_LENGTHS if count == ENROLMENT_REPETITIONS else REPETITION_SWEEP_LENGTHS
            models = setup.enrol_members(verifier, enrolments[modes.enrolment, count])
            systems.append(_SystemUnderTest(name, count, lengths, modes.test, verifier, models))
    for name, overrides in track(list(RECIPE_OPTIONS.items()), "Enrolling with each option"):
        verifier = worlds["txt"].build_verifier(**overrides)
        models = setup.enrol_members(verifier, enrolments["txt", ENROLMENT_REPETITIONS])
        systems.append(
            _SystemUnderTest(name, ENROLMENT_REPETITIONS, (OPTION_PASSWORD_LENGTH,), "txt", verifier, models)
        )
    return systems


def _segment_in_each_mode(
    attempt: ClaimAttempt, password_length: int, segmenter: Segmenter, rng: np.random.Generator
) -> dict[str, Answer]:
    text = np.resize(rng.permutation(sorted(attempt.words_by_unit)), password_length).tolist()
    reference = attempt.simulate_answer(text, segmenter, "man", rng)
    return {"man": reference} | {
        mode: segmenter.segment_audio(reference.samples, text, mode) for mode in ("txt", "nwd")
    }
