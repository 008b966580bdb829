"""Compares adaptation rules by their benefit to target speakers and their exposure to impostors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from benchmarks.defences.context import BenchmarkContext, TableRows, format_rate, split_recordings
from ivrasv.common.limits import MAX_PASSWORDS
from ivrasv.outcome import Result
from ivrasv.services.adaptation import REQUIRED_CONSECUTIVE_ACCEPTS, should_adapt
from ivrasv.training.speaker.simulation import CorpusSpeaker
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.cohort import Cohort
from ivrasv.voice.decision import Decision
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.verifier import Verifier

type AdaptationRule = Callable[[Sequence[Decision]], bool]
type CallAnswers = list[AnswerFeatures]

MIN_ENROLMENT_WORD_COUNT = 15
TARGET_CALL_COUNT = 10
TEST_ANSWER_COUNT = 4
CALLS_PER_IMPOSTOR = 4
MIN_RANDOM_IMPOSTOR_CALL_COUNT = 1000
CLOSEST_PAIR_COUNT = 4
CALLS_PER_CLOSEST_IMPOSTOR = 250
RANDOM_IMPOSTORS, CLOSEST_IMPOSTORS = "Impostors'", "Similar impostors'"
RULES: dict[str, AdaptationRule] = {
    "No adaptation": lambda decisions: False,
    "Any confident call": lambda decisions: decisions[-1].confident,
    "Two consecutive": lambda decisions: should_adapt(decisions, 2),
    "Three consecutive (in use)": should_adapt,
}


@dataclass
class RuleResults:
    update_counts: list[int] = field(default_factory=list)
    target_accepts: list[bool] = field(default_factory=list)
    target_llrs: list[float] = field(default_factory=list)
    # These two are keyed by the group of impostors.
    impostor_accepts: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    impostor_updates: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class MemberTrials:
    model: SpeakerModel
    target_calls: list[CallAnswers]
    test_answers: list[AnswerFeatures]
    impostor_calls: dict[str, list[CallAnswers]]


def measure_adaptation(context: BenchmarkContext, speakers: list[CorpusSpeaker]) -> TableRows:
    """Enrol members on a clean channel, adapt on a degraded one, and test on recordings that no call used."""
    verifier, rng = context.verifier, context.rng
    splits = {speaker: split_recordings(speaker, 5, lambda _: 3) for speaker in speakers}
    unranked_models = {
        speaker: verifier.build_unranked_model(
            context.simulate_answers(enrolment_words, context.channel_sampler.sample_clean(rng))
        )
        for speaker, (enrolment_words, _) in splits.items()
        if len(enrolment_words) >= MIN_ENROLMENT_WORD_COUNT
    }
    cohort = verifier.build_cohort(list(unranked_models.values()))
    models = {member: verifier.rank_units(model, cohort) for member, model in unranked_models.items()}
    impostor_calls = [
        (speaker, _simulate_impostor_call(context, speaker))
        for speaker in speakers
        if speaker not in models
        for _ in range(CALLS_PER_IMPOSTOR)
    ]
    closest_impostors = _find_closest_impostors(verifier, impostor_calls, models, cohort)
    random_call_count = math.ceil(MIN_RANDOM_IMPOSTOR_CALL_COUNT / len(models))

    results = {name: RuleResults() for name in RULES}
    for member, model in models.items():
        target_calls, test_answers = _simulate_target_calls(context, replace(member, words=splits[member][1]))
        same_sex_calls = [call for impostor, call in impostor_calls if impostor.sex == member.sex]
        random_calls = [
            same_sex_calls[index] for index in rng.permutation(len(same_sex_calls))[:random_call_count]
        ]
        closest_calls = []
        if impostor := closest_impostors.get(member):
            closest_calls = [
                _simulate_impostor_call(context, impostor) for _ in range(CALLS_PER_CLOSEST_IMPOSTOR)
            ]
        calls_by_group = {RANDOM_IMPOSTORS: random_calls, CLOSEST_IMPOSTORS: closest_calls}
        trials = MemberTrials(model, target_calls, test_answers, calls_by_group)
        for name, rule in RULES.items():
            _evaluate_rule(verifier, cohort, rule, trials, results[name])
    return _format_rows(results)


def _evaluate_rule(
    verifier: Verifier, cohort: Cohort, rule: AdaptationRule, trials: MemberTrials, results: RuleResults
) -> None:
    """Adapt one member's model under `rule`, test it, and append to `results`."""
    model = trials.model
    history = []
    update_count = 0
    for call in trials.target_calls:
        decision, valid_answers = _verify_call(verifier, call, model, cohort)
        history.append(decision)
        if rule(history):
            model = verifier.adapt(model, valid_answers, cohort)
            update_count += 1
    results.update_counts.append(update_count)

    decisions = [_verify_call(verifier, [answer], model, cohort)[0] for answer in trials.test_answers]
    results.target_accepts += [decision.result is Result.ACCEPT for decision in decisions]
    results.target_llrs += [decision.llr for decision in decisions if decision.llr is not None]

    for group, calls in trials.impostor_calls.items():
        decisions = [
            _verify_call(verifier, _map_to_enrolled_units(call, model), model, cohort)[0] for call in calls
        ]
        results.impostor_accepts[group] += [decision.result is Result.ACCEPT for decision in decisions]
        # The worst case is counted: a call may follow the target's calls, or any run of the impostor's.
        for index in range(len(decisions)):
            runs = (
                decisions[max(index - length, 0) : index + 1]
                for length in range(REQUIRED_CONSECUTIVE_ACCEPTS)
            )
            results.impostor_updates[group].append(any(rule([*history, *run]) for run in runs))


def _format_rows(results_by_rule: dict[str, RuleResults]) -> TableRows:
    columns = results_by_rule.values()
    yield "Rule", *results_by_rule
    yield "Updates per member", *(f"{np.mean(results.update_counts):.1f}" for results in columns)
    yield "Owner accepted", *(format_rate(results.target_accepts) for results in columns)
    yield "Owner's mean LLR", *(f"{np.mean(results.target_llrs):.1f}" for results in columns)
    for group in RANDOM_IMPOSTORS, CLOSEST_IMPOSTORS:
        yield (
            f"{group} calls accepted",
            *(_format_count(results.impostor_accepts[group]) for results in columns),
        )
        yield (
            f"{group} calls that would adapt",
            *(_format_count(results.impostor_updates[group]) for results in columns),
        )


def _format_count(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes):,}"


def _simulate_target_calls(
    context: BenchmarkContext, speaker: CorpusSpeaker
) -> tuple[list[CallAnswers], list[AnswerFeatures]]:
    """Return calls and test answers from disjoint recordings, all over one degraded channel."""
    extract_features = context.verifier.extract_features
    channel = context.channel_sampler.sample_degraded(context.rng)
    call_words, test_words = split_recordings(speaker, 2, lambda count: count // 2)
    test_answers = [
        extract_features(context.simulate_password(test_words, channel)) for _ in range(TEST_ANSWER_COUNT)
    ]
    calls = [
        [extract_features(context.simulate_password(call_words, channel)) for _ in range(MAX_PASSWORDS)]
        for _ in range(TARGET_CALL_COUNT)
    ]
    return calls, test_answers


def _simulate_impostor_call(context: BenchmarkContext, speaker: CorpusSpeaker) -> CallAnswers:
    sampler, rng = context.channel_sampler, context.rng
    channel = sampler.sample_clean(rng) if rng.random() < 0.5 else sampler.sample_degraded(rng)
    return [
        context.verifier.extract_features(context.simulate_password(speaker.words, channel))
        for _ in range(MAX_PASSWORDS)
    ]


def _find_closest_impostors(
    verifier: Verifier,
    impostor_calls: list[tuple[CorpusSpeaker, CallAnswers]],
    models: dict[CorpusSpeaker, SpeakerModel],
    cohort: Cohort,
) -> dict[CorpusSpeaker, CorpusSpeaker]:
    """Return the impostor by member, for the same-sex pairs with the highest mean LLRs."""
    llrs_by_pair = defaultdict(list)
    for (member, model), (impostor, call) in product(models.items(), impostor_calls):
        if member.sex == impostor.sex and (llr := verifier.score(call[0], model, cohort).llr) is not None:
            llrs_by_pair[member, impostor].append(llr)
    closest_impostors: dict[CorpusSpeaker, CorpusSpeaker] = {}
    for member, impostor in sorted(llrs_by_pair, key=lambda pair: -np.mean(llrs_by_pair[pair])):
        if len(closest_impostors) < CLOSEST_PAIR_COUNT:
            closest_impostors.setdefault(member, impostor)
    return closest_impostors


def _map_to_enrolled_units(call: CallAnswers, model: SpeakerModel) -> Iterator[AnswerFeatures]:
    """Replace unenrolled units in each prompt text, so that an impostor is never rejected for them."""
    enrolled_units = model.ranking.units
    for features in call:
        text = tuple(unit if unit in enrolled_units else min(enrolled_units) for unit in features.answer.text)
        yield replace(features, answer=replace(features.answer, text=text))


def _verify_call(
    verifier: Verifier, call: Iterable[AnswerFeatures], model: SpeakerModel, cohort: Cohort
) -> tuple[Decision, list[AnswerFeatures]]:
    """Score answers until the result is conclusive. Return the decision and the valid answers."""
    scores, valid_answers = [], []
    for features in call:
        scores.append(verifier.score(features, model, cohort))
        if not scores[-1].rejection_reason:
            valid_answers.append(features)
        decision = verifier.decide(scores, is_last=len(scores) == MAX_PASSWORDS)
        if decision.result is not Result.INCONCLUSIVE:
            break
    return decision, valid_answers
