"""The confusion-matrix paper's experiment: password selection and score weighting by ranked units."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.reproduce.setup import CONDITIONS, EnrolledModels, ExperimentSetup, WorldModelSetup
from ivrasv.cli.progress import track
from ivrasv.common.limits import PASSWORD_HISTORY_SIZE
from ivrasv.datasets.augmentation import SimulatedChannel
from ivrasv.evaluation.trials import Trial
from ivrasv.speech.vocabulary import UnitSequence
from ivrasv.training.speaker.simulation import CorpusSpeaker
from ivrasv.voice.confusion_matrix import ScoreMoments, UnitRanking
from ivrasv.voice.decision import WeightedTokenScore
from ivrasv.voice.passwords import generate_password

# Password selection: from all units, from fixed random units, from the best units, or as a live call does.
UNIFORM, FIXED, BEST, SAMPLED = "uniform", "fixed", "best", "sampled"
# The ranking's source: the member's enrolment, the pooled cohort, or the test trials.
ENROLMENT, POPULATION, ORACLE = "enrolment", "population", "oracle"

type Strategy = tuple[str, str]
"""The password selection and the ranking's source."""
type RankingKey = tuple[str, str, str, bool]
"""The channel condition, followed by an arm: a strategy, and whether token scores are weighted."""

BASELINE_ARM = (UNIFORM, ENROLMENT, False)
PAPER_ARM = (BEST, ENROLMENT, True)
PRODUCT_ARM = (SAMPLED, ENROLMENT, True)


@dataclass
class RankingResults:
    trials: dict[RankingKey, list[Trial]] = field(default_factory=lambda: defaultdict(list))
    rankings: dict[str, UnitRanking] = field(default_factory=dict)


class RankingExperiment:
    """Tests every strategy over the same channels, so that the strategies differ only in their passwords."""

    def __init__(
        self, setup: ExperimentSetup, world: WorldModelSetup, password_length: int, channel_count: int
    ) -> None:
        self._setup = setup
        self._password_length = password_length
        self._channel_count = channel_count
        self._verifier = world.build_verifier("paper")
        self._weighted_verifier = world.build_verifier("paper-sucm")
        self._models = setup.enrol_members(
            self._verifier, setup.simulate_enrolments(self._verifier.segmenter)
        )
        self._results = RankingResults(
            rankings={name: model.ranking for name, (model, _) in self._models.items()}
        )

    def run(self, strategies: Sequence[Strategy]) -> RankingResults:
        """Run `strategies`. The first must be (UNIFORM, ENROLMENT), whose trials give the oracle ranking."""
        rng = np.random.default_rng(3)
        for seed, member in enumerate(track(self._setup.members, "Testing password selection")):
            for condition in CONDITIONS:
                channels = [self._setup.sample_channel(condition, rng) for _ in range(self._channel_count)]
                rankings = {
                    ENROLMENT: self._results.rankings[member.name],
                    POPULATION: self._compute_population_ranking(member),
                }
                for selection, source in strategies:
                    key = (condition, selection, source)
                    token_scores = self._run_trials(member, channels, key, rankings[source], seed)
                    if ORACLE not in rankings:
                        rankings[ORACLE] = _compute_oracle_ranking(rankings[source].units, *token_scores)
        return self._results

    def _run_trials(
        self,
        member: CorpusSpeaker,
        channels: Sequence[SimulatedChannel],
        key: tuple[str, str, str],
        ranking: UnitRanking,
        seed: int,
    ) -> tuple[list[WeightedTokenScore], list[WeightedTokenScore]]:
        """Record the trials under `key`. For UNIFORM, return the target and impostor token scores."""
        _, selection, _ = key
        model, cohort = self._models[member.name]
        models: EnrolledModels = {member.name: (replace(model, ranking=ranking), cohort)}
        passwords = self._generate_passwords(selection, ranking, random.Random(seed))
        rng = np.random.default_rng(seed)
        target_tokens: list[WeightedTokenScore] = []
        impostor_tokens: list[WeightedTokenScore] = []
        for attempt in self._setup.generate_attempts(member, channels, passwords, seed):
            answer = attempt.simulate_answer(
                passwords[attempt.channel_index], self._verifier.segmenter, "txt", rng
            )
            features = self._verifier.extract_features(answer)
            for is_weighted, verifier in (False, self._verifier), (True, self._weighted_verifier):
                self._results.trials[*key, is_weighted].append(
                    attempt.score_trial(verifier, features, models)
                )
            if selection == UNIFORM:
                tokens = target_tokens if attempt.caller is member else impostor_tokens
                tokens += self._verifier.score(features, model, cohort).tokens
        return target_tokens, impostor_tokens

    def _generate_passwords(
        self, selection: str, ranking: UnitRanking, rng: random.Random
    ) -> list[UnitSequence]:
        length = self._password_length
        units = sorted(ranking.units)
        unit_pools = {UNIFORM: units, FIXED: rng.sample(units, length), BEST: ranking.units[:length]}
        passwords: list[UnitSequence] = []
        for _ in range(self._channel_count):
            if selection == SAMPLED:
                passwords.append(
                    generate_password(ranking, passwords[-PASSWORD_HISTORY_SIZE:], length, rng=rng)
                )
            else:
                passwords.append(tuple(rng.sample(unit_pools[selection], length)))
        return passwords

    def _compute_population_ranking(self, member: CorpusSpeaker) -> UnitRanking:
        model, cohort = self._models[member.name]
        (statistics,) = cohort.population_statistics.values()
        merits = dict(zip(self._verifier.units, statistics.compute_merits(statistics, 0), strict=True))
        return UnitRanking.from_merits({unit: merits[unit] for unit in model.ranking.units})


def _compute_oracle_ranking(
    units: Sequence[str],
    target_tokens: Sequence[WeightedTokenScore],
    impostor_tokens: Sequence[WeightedTokenScore],
) -> UnitRanking:
    """Rank `units` by the separation (d-prime) of their target and impostor scores in the test trials."""
    target, impostor = (
        ScoreMoments.from_scores(
            units, [token.unit for token in tokens], np.array([token.score for token in tokens])
        )
        for tokens in (target_tokens, impostor_tokens)
    )
    prior_mean = np.zeros_like(target.mean)
    mean_gaps = target.compute_shrunk_mean(prior_mean, 1) - impostor.compute_shrunk_mean(prior_mean, 1)
    merits = 2 * mean_gaps / (target.compute_std() + impostor.compute_std())
    return UnitRanking.from_merits(dict(zip(units, merits, strict=True)))
