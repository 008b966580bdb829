from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.voice.confusion_matrix import (
    MAX_IMPOSTORS,
    Impostor,
    ScoreMoments,
    UnitRanking,
    UnitScoreStatistics,
    cross_validate_targets,
    score_impostors,
)
from ivrasv.voice.experts.expert import Expert, Take, group_by_unit

UNITS = ("a", "b", "c")
SCORE_BATCHES = st.lists(
    st.lists(st.tuples(st.sampled_from(UNITS), st.floats(-50, 50)), max_size=8), min_size=1, max_size=6
)


class DistanceExpert(Expert):
    """Scores a scalar observation by its negated distance from the speaker's mean."""

    def observe(self, answer):
        raise NotImplementedError

    def enrol(self, takes):
        return {unit: np.mean(values) for unit, values in group_by_unit(takes).items()}

    def scorer(self, speakers):
        return lambda takes: np.array(
            [[-abs(value - means.get(unit, np.nan)) for unit, value in takes] for means in speakers]
        )


EXPERT = DistanceExpert(None)


def compute_moments(unit_score_pairs):
    scores = np.array([score for _, score in unit_score_pairs], float)
    return ScoreMoments.from_scores(UNITS, [unit for unit, _ in unit_score_pairs], scores)


def make_moments(**scores_by_unit):
    return compute_moments([(unit, score) for unit, scores in scores_by_unit.items() for score in scores])


def make_takes(values):
    return [Take("a", value) for value in values]


def compute_impostor_moments(target_values, impostor_values):
    takes = make_takes(target_values)
    impostors = [Impostor(str(value), make_takes([value]), EXPERT) for value in impostor_values]
    target = cross_validate_targets(EXPERT, takes, UNITS).target
    return score_impostors(EXPERT, EXPERT.enrol(takes), target, impostors, UNITS)


@given(SCORE_BATCHES)
def test_pooled_moments_equal_batch_computation(batches):
    pooled = reduce(lambda *pair: ScoreMoments.pool(pair), map(compute_moments, batches))
    for index, unit in enumerate(UNITS):
        scores = np.array([score for batch in batches for scored_unit, score in batch if scored_unit == unit])
        expected = (len(scores), scores.mean(), len(scores) * scores.var()) if len(scores) else (0, 0, 0)
        actual = pooled.count[index], pooled.mean[index], pooled.sum_squared_deviations[index]
        assert actual == pytest.approx(expected, abs=1e-6)


def test_adaptation_adds_new_scores_to_target_statistics(paper):
    adapted_model = paper.verifier.adapt(paper.model, [paper.make_answer()], paper.cohort)
    before, after = (
        model.expert_models["words"].score_statistics.target for model in (paper.model, adapted_model)
    )
    assert after.count.tolist() == [4, 3, 4, 3, 3, 4, 3, 4, 3, 4]
    assert after.mean[5] == pytest.approx((3 * before.mean[5] + paper.compute_token_scores()[0]) / 4)


def test_merit_is_mean_difference_in_impostor_stds():
    statistics = UnitScoreStatistics(
        make_moments(a=[4], b=[1], c=[9]), make_moments(a=[-1, 0, 1], b=[-2, -1, 0], c=[7, 8, 9])
    )
    assert statistics.compute_merits(statistics, shrinkage=0) == pytest.approx([4, 2, 1], rel=1e-4)


@pytest.mark.parametrize(
    ("prior_count", "expected"), [(0, [12, 10, 12.5]), (3, [11.25, 10.75, 12.5]), (1e9, [10.5, 11.5, 12.5])]
)
def test_mean_shrinks_toward_population_at_speaker_level(prior_count, expected):
    moments = make_moments(a=[12, 12, 12], b=[10, 10, 10])
    assert moments.compute_shrunk_mean(np.array([0.0, 1.0, 2.0]), prior_count) == pytest.approx(expected)


def test_recipe_shrinkage_changes_ranking(make_paper_variant):
    unshrunk, shrunk = (make_paper_variant(matrix={"shrinkage": value}).model.ranking for value in (0, 1000))
    assert unshrunk.units != shrunk.units


def test_target_scores_are_cross_validated():
    # Held out, 0 is scored against 4.5, 3 against 3, and 6 against 1.5. A model of all three would give -2.
    target = cross_validate_targets(EXPERT, make_takes([0, 3, 6]), UNITS).target
    assert (target.count[0], target.mean[0]) == (3, -3)


def test_single_take_gives_no_target_score():
    assert not cross_validate_targets(EXPERT, make_takes([5]), UNITS).target.count.any()


def test_impostor_count_is_bounded():
    moments = compute_impostor_moments([0, 1, 2], range(100, 100 + 5 * MAX_IMPOSTORS))
    assert moments.count.sum() == MAX_IMPOSTORS


def test_second_account_of_speaker_is_excluded_from_impostors():
    moments = compute_impostor_moments([0, 1, 2], [21, 22, 23, 1])
    assert (moments.count[0], moments.mean[0]) == (3, -21)


def test_first_account_is_ranked_against_bundled_cohort(paper):
    ranking = paper.model.ranking
    assert sorted(ranking.units) == list("0123456789")
    assert list(ranking.merits) == sorted(ranking.merits, reverse=True)
    assert ranking.merits[0] > ranking.merits[-1] > 0


def test_score_is_independent_of_other_members_rankings(make_paper_variant):
    harness = make_paper_variant(matrix={"weigh": True}, experts={"words": {"normaliser": "cohort"}})
    verifier = harness.verifier
    member = verifier.enrol(
        [harness.make_answer("rms", text, 0) for text in ("01234", "56789")], harness.cohort
    )
    first_llr, second_llr = (
        verifier.score(harness.make_answer("rms"), harness.model, verifier.build_cohort([model])).llr
        for model in (member, replace(member, ranking=harness.model.ranking))
    )
    assert first_llr == second_llr


@given(st.lists(st.floats(-20, 20), min_size=3, max_size=3))
def test_unit_weights_are_positive_in_ranking_order(merits):
    ranking = UnitRanking.from_merits(dict(zip(UNITS, merits, strict=True)))
    weights = ranking.compute_weights([*ranking.units, "never enrolled"])
    assert weights.min() > 0
    assert (np.diff(weights) <= 0).all()
