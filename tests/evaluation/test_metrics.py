import math
import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from ivrasv.common.csv_io import write_csv
from ivrasv.evaluation.bootstrap import compute_confidence_intervals, compute_per_speaker_eer
from ivrasv.evaluation.metrics import DetCurve, MetricCalculator, compute_metrics
from ivrasv.evaluation.trials import Trial, Trials, read_scores

SCORE_LISTS = st.lists(st.one_of(st.integers(-4, 4), st.just(-math.inf)), min_size=1, max_size=12)


def make_trials(target_scores, impostor_scores, claimed="ana", sex="", impostor_kind="impostor"):
    scores_by_kind = {"target": target_scores, impostor_kind: impostor_scores}
    return [
        Trial(score, kind, claimed, sex=sex) for kind, scores in scores_by_kind.items() for score in scores
    ]


def compute_score_metrics(target_scores, impostor_scores):
    return compute_metrics(Trials.from_trials(make_trials(target_scores, impostor_scores)))


def test_metrics_match_worked_example():
    metrics = compute_score_metrics([1, 3, 4, 5], [-2, -1, 0, 2, 3])
    assert metrics["eer"] == 0.25
    assert metrics["frr_at_far_1"] == metrics["min_dcf"] == 0.5


def test_metrics_of_normal_scores_match_closed_form():
    quantiles = norm.ppf((np.arange(20_000) + 0.5) / 20_000, scale=3)
    metrics = compute_score_metrics(quantiles + 4.5, quantiles - 4.5)
    assert metrics["eer"] == pytest.approx(norm.cdf(-1.5), abs=1e-3)
    assert metrics["frr_at_far_0.1"] == pytest.approx(norm.cdf(norm.isf(0.001) - 3), abs=0.01)
    # These scores are true log-likelihood ratios, so no calibration can reduce their cost.
    expected_cllr = norm(4.5, 3).expect(lambda llr: np.logaddexp(0, -llr) / np.log(2))
    assert (metrics["cllr"], metrics["min_cllr"]) == pytest.approx((expected_cllr, expected_cllr), abs=2e-3)


def test_uninformative_scores_cost_one():
    metrics = compute_score_metrics([0, 0], [0, 0, 0])
    assert (metrics["cllr"], metrics["min_cllr"], metrics["min_dcf"]) == pytest.approx((1, 1, 1))


@given(SCORE_LISTS, SCORE_LISTS)
def test_eer_matches_exhaustive_threshold_search(target_scores, impostor_scores):
    error_rates = [
        (np.mean(np.array(target_scores) < threshold), np.mean(np.array(impostor_scores) >= threshold))
        for threshold in [-math.inf, *range(-4, 6)]
    ]
    assert compute_score_metrics(target_scores, impostor_scores)["eer"] == pytest.approx(
        min(map(max, error_rates))
    )


@given(SCORE_LISTS, SCORE_LISTS, st.randoms())
def test_integer_weights_equal_repeated_trials(target_scores, impostor_scores, rng):
    trials = Trials.from_trials(make_trials(target_scores, impostor_scores))
    weights = np.array([rng.randrange(3) for _ in trials.scores])
    repeated_trials = trials.select(np.repeat(np.arange(len(weights)), weights))
    assert MetricCalculator(trials).compute_metrics(weights) == pytest.approx(
        compute_metrics(repeated_trials)
    )


def test_interval_widens_when_errors_concentrate_in_one_speaker():
    def compute_interval_width(error_counts):
        trials = Trials.from_trials(
            trial
            for index, error_count in enumerate(error_counts)
            for trial in make_trials([-1] * error_count + [1] * (20 - error_count), [0] * 20, str(index))
        )
        interval = compute_confidence_intervals(trials)["frr_at_far_1"]
        assert interval.value == 0.1
        return interval.high - interval.low

    assert compute_interval_width([2] * 10) == 0
    assert compute_interval_width([20] + [0] * 9) > 0.25


def test_interval_accounts_for_one_impostor_accepted_on_every_account():
    trials = Trials.from_trials(
        Trial(
            score=0,
            kind="target" if claimed == caller else "impostor",
            claimed=claimed,
            caller=caller,
            decision="accept" if caller in (claimed, "j") else "reject",
        )
        for claimed in "abcde"
        for caller in claimed + "fghij"
    )
    interval = compute_confidence_intervals(trials)["accepted_impostor"]
    assert interval.low == 0 < interval.value == 0.2 < 0.5 < interval.high


# Each man is separable by his own threshold, but no single threshold separates all three.
MALE_TRIALS = [
    trial for offset in (0, 10, 20) for trial in make_trials([offset + 1], [offset], str(offset), "m")
]


def test_per_speaker_eer_uses_speaker_dependent_thresholds():
    trials = Trials.from_trials(MALE_TRIALS)
    assert compute_per_speaker_eer(trials).value == 0 < compute_metrics(trials)["eer"]


def test_per_speaker_eer_weights_sexes_equally():
    # Her one impostor of the other sex outscores her, and has the same weight as her nine of the same sex.
    female_trials = make_trials([5, 5], [0] * 9, "ana", "f") + make_trials([], [9], "ana", "f", "other-sex")
    assert compute_per_speaker_eer(Trials.from_trials(MALE_TRIALS + female_trials)).value == pytest.approx(
        0.25
    )


@pytest.mark.corpora
@pytest.mark.parametrize("seed", range(20))
def test_metrics_match_external_benchmark_script(corpora, tmp_path, seed):
    rng = np.random.default_rng(seed)
    kinds = (
        ["target"] * rng.integers(1, 300) + ["impostor"] * rng.choice([7, 1000, 3000]) + ["extra-digits"] * 5
    )
    trial_rows, score_rows = [], []
    for index, kind in enumerate(kinds):
        key = f"{index}.wav", f"s{index % 9}", "1 2"
        score = round(rng.normal(3 * (kind == "target")), seed % 4)
        trial_rows.append((*key, kind))
        score_rows.append((*key, score if rng.random() > 0.02 else None, "accept" if score > 2 else "reject"))
    trials_path, scores_path = tmp_path / "trials.csv", tmp_path / "scores.csv"
    write_csv(trials_path, ("audio", "claimed", "text", "kind"), trial_rows)
    write_csv(scores_path, ("audio", "claimed", "text", "score", "decision"), score_rows[::-1])
    expected_percents = runpy.run_path(corpora.parent / "benchmark/report.py")["figures"](
        trials_path, scores_path
    )
    metrics = compute_metrics(read_scores(scores_path, trials_path))
    assert len(expected_percents) == 6
    assert {name: 100 * metrics[name] for name in expected_percents} == pytest.approx(expected_percents)


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_merging_score_runs_preserves_metrics(decimals):
    rng = np.random.default_rng(decimals)
    kinds = rng.choice(["target", "impostor", "other-sex"], 2000)
    scores = rng.normal(3 * (kinds == "target")).round(decimals)
    weights = rng.poisson(1, 2000)
    scores[::97] = -np.inf
    trials = Trials.from_trials(Trial(score, kind, "ana") for score, kind in zip(scores, kinds, strict=True))
    full_curve = DetCurve.from_trials(trials.select(np.repeat(np.arange(2000), weights)))
    expected = {
        "eer": full_curve.compute_eer(),
        "frr_at_far_1": full_curve.compute_frr_at_far(0.01),
        "min_dcf": full_curve.compute_min_dcf(),
        "min_cllr": full_curve.compute_min_cllr(),
    }
    metrics = MetricCalculator(trials).compute_metrics(weights)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
