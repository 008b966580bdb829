from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ivrasv.speech.hmm import Hmm, HmmBank, HmmEstimator, compute_statistics, map_adapt_means

CENTRES = np.array([-10.0, 0.0, 10.0])


def make_sequences(count, shift=0.0, seed=0):
    """Return sequences of three states of five frames. The second dimension has modes at -3 and 3."""
    rng = np.random.default_rng(seed)
    clean = [np.column_stack((np.repeat(CENTRES + shift, 5), rng.choice([-3, 3], 15))) for _ in range(count)]
    return [(frames + rng.normal(0, 1, frames.shape)).astype(np.float32) for frames in clean]


@pytest.fixture(scope="module")
def world_hmm():
    return HmmEstimator(iteration_count=80).train(make_sequences(100), state_count=3, component_count=2)


def test_training_recovers_source_parameters(world_hmm):
    np.testing.assert_allclose(world_hmm.means[..., 0], np.tile(CENTRES, (2, 1)).T, atol=0.3)
    np.testing.assert_allclose(np.sort(world_hmm.means[..., 1]), [[-3, 3]] * 3, atol=0.3)
    np.testing.assert_allclose(world_hmm.variances, 1, atol=0.3)
    np.testing.assert_allclose(world_hmm.self_loop_probabilities, 0.8, atol=0.01)


def test_baum_welch_iterations_increase_likelihood(world_hmm):
    sequences, hmm, log_likelihoods = make_sequences(10, shift=2), world_hmm, []
    for _ in range(5):
        statistics = compute_statistics(hmm, sequences)
        log_likelihoods.append(statistics.log_likelihood)
        hmm = HmmEstimator().update_parameters(hmm, statistics)
    assert all(current > previous - 1e-2 for previous, current in pairwise(log_likelihoods))
    assert log_likelihoods[-1] > log_likelihoods[0] + 100


def test_map_adaptation_interpolates_means_by_relevance(world_hmm):
    statistics = compute_statistics(world_hmm, make_sequences(20, shift=2))
    mean_shifts = [
        (map_adapt_means(world_hmm, statistics, relevance).means - world_hmm.means)[..., 0].mean()
        for relevance in (1e-3, 50, 1e9)
    ]
    assert mean_shifts == pytest.approx([2, 1, 0], abs=0.2)


def test_statistics_subtraction_equals_leave_one_out(world_hmm):
    sequences = make_sequences(3)
    remainder = compute_statistics(world_hmm, sequences) - compute_statistics(world_hmm, sequences[:1])
    np.testing.assert_allclose(
        remainder.moments, compute_statistics(world_hmm, sequences[1:]).moments, atol=1e-6
    )


def test_hmm_bank_scores_match_individual_scores(world_hmm):
    models = [replace(world_hmm, means=world_hmm.means + shift) for shift in (0, 1, -2)]
    (frames,) = make_sequences(1)
    assert HmmBank(models).score(frames) == pytest.approx([hmm.score(frames) for hmm in models], abs=1e-2)


def test_training_single_frame_applies_floors():
    hmm = HmmEstimator(momentum=0.3).train([np.ones((1, 2), np.float32)], state_count=3, component_count=2)
    assert hmm.variances.min() == 0.005
    assert hmm.self_loop_probabilities.min() == 1e-4
    assert np.isfinite(hmm.score(make_sequences(1)[0]))


def test_update_unused_gaussian_keeps_floor_weight(world_hmm):
    unimodal = [np.column_stack((frames[:, 0], np.full(15, 30, np.float32))) for frames in make_sequences(5)]
    hmm = HmmEstimator(probability_floor=0.01).update_parameters(
        world_hmm, compute_statistics(world_hmm, unimodal)
    )
    assert hmm.weights.min() == pytest.approx(0.01, rel=0.05)


def test_baum_welch_momentum_overshoots_means(world_hmm):
    sequences = make_sequences(20, shift=2)
    baseline, with_momentum = (
        HmmEstimator(momentum=momentum, iteration_count=2).run_baum_welch(
            world_hmm, lambda hmm: compute_statistics(hmm, sequences)
        )
        for momentum in (0, 0.25)
    )
    assert (with_momentum.means - baseline.means)[..., 0].mean() == pytest.approx(0.25 * 2, abs=0.1)


def test_hmm_arrays_round_trip_under_stored_keys(world_hmm):
    arrays = world_hmm.to_arrays()
    assert list(arrays) == ["weights", "means", "variances", "stay"]
    (frames,) = make_sequences(1)
    assert Hmm.from_arrays(arrays).score(frames) == world_hmm.score(frames)
