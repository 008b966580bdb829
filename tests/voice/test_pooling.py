"""Pooled answers of one call, and the further channels of a speaker model."""

from dataclasses import replace

import pytest

from ivrasv.outcome import Reason, Result
from ivrasv.voice.ensemble import MAX_ADDED_CHANNELS
from tests.support.verifiers import build_default_model, make_answer

TEXTS = ("52907", "13468", "90215")


@pytest.fixture(scope="module")
def cohort(verifier):
    return verifier.build_cohort([])


@pytest.fixture(scope="module")
def model(verifier, cohort):
    return verifier.rank_units(build_default_model("john"), cohort)


def score_call(verifier, answers, model, cohort):
    scores = []
    for answer in answers:
        scores.append(verifier.score(answer, model, cohort, scores))
    return scores


def make_call(verifier, name, speed=100):
    return [verifier.extract_features(make_answer(name, text, speed=speed)) for text in TEXTS]


def test_pooled_score_of_target_exceeds_mean_of_answers_and_decides_call(verifier, model, cohort):
    scores = score_call(verifier, make_call(verifier, "john"), model, cohort)
    decision = verifier.decide(scores, is_last=True)
    assert scores[0].pooled_llr is None
    assert scores[-1].pooled_llr > sum(score.llr for score in scores) / len(scores)
    assert (decision.result, decision.llr) == (Result.ACCEPT, scores[-1].pooled_llr)
    assert decision.threshold > verifier.decide(scores[:1], is_last=False).threshold


def test_answer_with_wrong_words_is_not_pooled(verifier, model, cohort):
    first, second, _ = make_call(verifier, "john")
    wrong_answer = verifier.segmenter.segment_audio(make_answer("john", "13468").samples, "52907")
    scores = score_call(verifier, [first, wrong_answer, second], model, cohort)
    assert scores[1].rejection_reason is Reason.WRONG_WORDS
    assert scores[-1].pooled_llr == score_call(verifier, [first, second], model, cohort)[-1].pooled_llr


def test_added_channel_raises_its_scores_and_lowers_none_on_first_channel(verifier, model, cohort):
    updated_model = verifier.add_channel(model, make_call(verifier, "john", speed=106), cohort)
    updated_model = verifier.load_model(replace(updated_model, ranking=model.ranking).to_bytes())

    def compute_gain(speed):
        answer = make_answer("john", "70436", 4, speed)
        return verifier.score(answer, updated_model, cohort).llr - verifier.score(answer, model, cohort).llr

    assert compute_gain(106) > 0.5
    assert compute_gain(100) > -1e-3


def test_model_keeps_limited_number_of_channels(verifier, model, cohort):
    for _ in range(MAX_ADDED_CHANNELS + 1):
        model = verifier.add_channel(model, make_call(verifier, "john")[:1], cohort)
    assert len(model.added_channels) == MAX_ADDED_CHANNELS


def test_serialised_features_give_same_score_without_audio(verifier, model, cohort):
    call = make_call(verifier, "john")
    restored_call = verifier.load_features(verifier.serialise_features(call))
    assert [len(features.answer.samples) for features in restored_call] == [0, 0, 0]
    assert verifier.compute_raw_score(restored_call, model, cohort) == verifier.compute_raw_score(
        call, model, cohort
    )


@pytest.mark.parametrize(("name", "expected"), [("john", False), ("rms", True), ("cori", True)])
def test_other_speaker_is_recognised(verifier, model, cohort, name, expected):
    assert verifier.is_other_speaker(make_call(verifier, name), model, cohort) is expected
