"""Fits a recipe's calibration to trials from simulated deployments of several sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ivrasv.common.limits import MAX_PASSWORDS
from ivrasv.datasets.augmentation import HandsetResponse, SimulatedChannel
from ivrasv.training.speaker.simulation import CallSimulator, CorpusSpeaker, split_repetitions
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.calibration import Calibration
from ivrasv.voice.cohort import Cohort
from ivrasv.voice.conditions import ConditionModel
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.verifier import RawScore, Verifier

# The threshold depends on the random handset and cohorts, so impostor scores are pooled over rounds.
# Each round has the greatest number of accounts in one deployment. None enrols half of the speakers.
IMPOSTOR_ROUND_DEPLOYMENT_SIZES = (None, None, 8, 3, 1)
ANSWERS_PER_ROUND = 360
MAX_IMPOSTORS_PER_ACCOUNT = 8
# Corpora that are left out of the fit have about this multiple of the fitted false-accept rate.
UNSEEN_POPULATION_RATE_FACTOR = 2
_NOISY_SNR_RANGE_DB = (5, 14)

type _CallAnswers = list[AnswerFeatures]


class _Account(NamedTuple):
    speaker: CorpusSpeaker
    model: SpeakerModel
    cohort: Cohort
    impostors: Sequence[CorpusSpeaker]  # None of them is in the cohort.


@dataclass(frozen=True)
class CalibrationTrainer:
    simulator: CallSimulator
    verifier: Verifier

    def fit_calibration(self, populations: Sequence[Sequence[CorpusSpeaker]]) -> Calibration:
        """Fit a calibration to trials within each of the `populations`."""
        # The matrices are small, so further BLAS threads would only spin.
        with threadpool_limits(1):
            targets = [trial for speakers in populations for trial in self._score_target_round(speakers)]
            impostors = [
                trial
                for speakers in populations
                for deployment_size in IMPOSTOR_ROUND_DEPLOYMENT_SIZES
                for trial in self._score_impostor_round(speakers, deployment_size)
            ]
        target_scores, impostor_scores = (
            np.array([trial.score for trial in trials]) for trials in (targets, impostors)
        )
        # This also rejects too few trials, before the condition model needs them.
        calibration = Calibration.fit(target_scores, impostor_scores)
        if not self.verifier.ensemble.supports_conditions:
            return calibration
        model = ConditionModel.fit(impostor_scores, [trial.conditions for trial in impostors])
        target_scores, impostor_scores = (
            np.array([model.scale_score(trial.score, trial.conditions) for trial in trials])
            for trials in (targets, impostors)
        )
        calibration = Calibration.fit(target_scores, impostor_scores).add_margin(
            UNSEEN_POPULATION_RATE_FACTOR
        )
        return calibration.model_copy(update={"conditions": model})

    def _score_target_round(self, speakers: Sequence[CorpusSpeaker]) -> Iterator[RawScore]:
        models, calls = self._simulate_round(speakers, split_words=True)
        for account in self._create_accounts(models, None):
            for call in calls[account.speaker]:
                yield from self._score_call(call, account)

    def _score_impostor_round(
        self, speakers: Sequence[CorpusSpeaker], deployment_size: int | None
    ) -> Iterator[RawScore]:
        """An impostor has the claimed speaker's sex. Both use all their words, as in a real call."""
        models, calls = self._simulate_round(speakers, split_words=False)
        for account in self._create_accounts(models, deployment_size):
            impostors = [
                impostor for impostor in account.impostors if not impostor.is_opposite_sex(account.speaker)
            ]
            for index in self.simulator.rng.permutation(len(impostors))[:MAX_IMPOSTORS_PER_ACCOUNT].tolist():
                for call in calls[impostors[index]]:
                    yield from self._score_call(call, account)

    def _score_call(self, call: _CallAnswers, account: _Account) -> Iterator[RawScore]:
        """Score each answer alone and, if the recipe pools answers, several of them together.

        A live call prompts only enrolled units, but few speakers in a corpus have recorded every unit. An
        answer therefore counts if most of its units are enrolled.
        """
        enrolled_units = account.model.ranking.units
        answers = [
            features
            for features in call
            if 2 * sum(unit in enrolled_units for unit in features.answer.text) > len(features.answer.text)
        ]
        utterances = [[features] for features in answers]
        if self.verifier.ensemble.supports_conditions and len(answers) > 1:
            utterances.append(answers[: self.simulator.rng.integers(2, len(answers) + 1)])
        for utterance in utterances:
            if raw_score := self.verifier.compute_raw_score(utterance, account.model, account.cohort):
                yield raw_score

    def _simulate_round(
        self, speakers: Sequence[CorpusSpeaker], split_words: bool
    ) -> tuple[dict[CorpusSpeaker, SpeakerModel], dict[CorpusSpeaker, list[_CallAnswers]]]:
        """Return each speaker's unranked model and calls. All speakers enrol on one handset."""
        simulator = self.simulator
        handset = simulator.channel_sampler.sample_clean(simulator.rng).handset
        channels = self._sample_channels(handset)
        call_count = ANSWERS_PER_ROUND // MAX_PASSWORDS // len(speakers) + 1
        models, calls = {}, {}
        for speaker in simulator.track_progress(speakers, "Simulating trials"):
            enrolment_words, test_words = split_repetitions(speaker) if split_words else [speaker.words] * 2
            enrolment_channel = simulator.channel_sampler.sample_clean(simulator.rng, handset)
            models[speaker] = simulator.simulate_enrolment(enrolment_words, enrolment_channel)
            calls[speaker] = [
                [simulator.simulate_password(test_words, channel) for _ in range(MAX_PASSWORDS)]
                for _, channel in zip(range(call_count), channels, strict=False)
            ]
        return models, calls

    def _sample_channels(self, enrolment_handset: HandsetResponse) -> Iterator[SimulatedChannel]:
        """Cycle through the enrolment's handset, a degraded channel, another handset and a noisy channel."""
        sampler, rng = self.simulator.channel_sampler, self.simulator.rng
        while True:
            yield sampler.sample_clean(rng, enrolment_handset)
            yield sampler.sample_degraded(rng)
            yield sampler.sample_clean(rng)
            yield sampler.sample_degraded(rng, _NOISY_SNR_RANGE_DB)

    def _create_accounts(
        self, unranked_models: dict[CorpusSpeaker, SpeakerModel], deployment_size: int | None
    ) -> Iterator[_Account]:
        """Halve the speakers at random. Each half enrols in deployments, and is the other's impostors."""
        speakers = list(unranked_models)
        speakers = [speakers[index] for index in self.simulator.rng.permutation(len(speakers)).tolist()]
        for half, impostors in (speakers[::2], speakers[1::2]), (speakers[1::2], speakers[::2]):
            for members in batched(half, deployment_size or len(half), strict=False):
                models, cohort = self.verifier.rank_as_cohort(
                    {member: unranked_models[member] for member in members}
                )
                yield from (_Account(member, models[member], cohort, impostors) for member in members)
