import numpy as np
import pytest
from hmmlearn.hmm import GMMHMM
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.kernels.gmm import DiagonalGmms
from ivrasv.kernels.trellis import Graph, Viterbi, forward_backward

SEEDS = st.integers(0, 1000)


def make_random_model(seed):
    """Return an ergodic HMM as an hmmlearn model and as kernel objects, and frames far from the origin."""
    rng = np.random.default_rng(seed)
    state_count, component_count, dimension_count = (
        rng.integers(2, 20),
        rng.integers(1, 8),
        rng.integers(1, 14),
    )
    model = GMMHMM(state_count, component_count, covariance_type="diag")
    model.startprob_, model.transmat_ = (
        rng.dirichlet(np.ones(state_count)),
        rng.dirichlet(np.ones(state_count), state_count),
    )
    model.weights_ = rng.dirichlet(np.ones(component_count), state_count)
    model.means_ = rng.normal(100, 1, (state_count, component_count, dimension_count))
    model.covars_ = rng.uniform(0.5, 2, model.means_.shape)
    log_transitions, index = np.log(model.transmat_), np.arange(state_count)
    sources, targets = np.nonzero((index[:, None] != index) & (index[:, None] + 1 != index))
    dense_weights = (
        log_transitions[index, index],
        log_transitions[index - 1, index],
        np.log(model.startprob_),
        np.zeros(state_count),
    )
    graph = Graph(index, *dense_weights, sources, targets, log_transitions[sources, targets])
    frames = rng.normal(100, 1.5, (rng.integers(1, 80), dimension_count)).astype(np.float32)
    return model, DiagonalGmms(model.weights_, model.means_, model.covars_), graph, frames


@given(SEEDS)
def test_viterbi_matches_hmmlearn(seed):
    model, gmms, graph, frames = make_random_model(seed)
    search = Viterbi(graph)
    search.feed(gmms.compute_log_likelihoods(frames))
    log_likelihood, path = model.decode(frames.astype(float))
    assert search.get_final_scores().max() == pytest.approx(log_likelihood, abs=1e-2)
    assert search.trace_path(search.get_final_scores().argmax()).tolist() == path.tolist()
    assert search.get_best_state() == (search.get_final_scores().max(), path[-1])
    segments = search.trace_segments(path[-1], list(range(graph.state_count)))
    assert [state for state, start, end in segments for _ in range(start, end)] == path.tolist()
    assert len(segments) == 1 + np.count_nonzero(np.diff(path))


@given(SEEDS)
def test_baum_welch_statistics_match_hmmlearn(seed):
    model, gmms, graph, frames = make_random_model(seed)
    log_likelihood, occupancy, self_loop_counts = forward_backward(
        graph, gmms.compute_log_likelihoods(frames)
    )
    moments = np.zeros((*model.weights_.shape, 1 + 2 * frames.shape[1]))
    gmms.accumulate(frames, occupancy, moments)
    np.testing.assert_allclose(occupancy, model.predict_proba(frames.astype(float)), atol=1e-3)
    expected, expected_log_likelihood = model._do_estep(frames.astype(float), None)
    assert log_likelihood == pytest.approx(expected_log_likelihood, abs=1e-2)
    np.testing.assert_allclose(self_loop_counts, expected["trans"].diagonal(), atol=2e-3)
    np.testing.assert_allclose(moments[..., 0], expected["post_mix_sum"], atol=2e-3)
    first_order = expected["m_n"] - model.means_weight[..., None] * model.means_prior
    np.testing.assert_allclose(moments[..., 1 : 1 + frames.shape[1]], first_order, atol=0.2)


@given(SEEDS, st.lists(st.integers(0, 80), max_size=9))
def test_viterbi_chunked_input_matches_whole_input(seed, split_indices):
    _, gmms, graph, frames = make_random_model(seed)
    whole, chunked = Viterbi(graph), Viterbi(graph)
    whole.feed(gmms.compute_log_likelihoods(frames))
    for chunk in np.split(frames, sorted(split_indices)):
        chunked.feed(gmms.compute_log_likelihoods(chunk))
    assert np.array_equal(whole.get_final_scores(), chunked.get_final_scores())
    assert np.array_equal(whole.trace_path(0), chunked.trace_path(0))


def build_chain(state_count=3, **overrides):
    log_half, log_zeros = np.full(state_count, np.log(0.5)), [-np.inf] * (state_count - 1)
    arguments = {
        "columns": range(state_count),
        "self_loop_weights": log_half,
        "step_weights": log_half,
        "initial_weights": [0, *log_zeros],
        "final_weights": [*log_zeros, 0],
    }
    return Graph(**arguments | overrides)


def test_forward_backward_three_state_chain_matches_closed_form():
    # There are three paths of four frames, and each has three transitions of probability 0.5.
    log_likelihood, occupancy, self_loop_counts = forward_backward(
        build_chain(), np.zeros((4, 3), np.float32)
    )
    assert np.exp(log_likelihood) == pytest.approx(3 / 8)
    np.testing.assert_allclose(3 * occupancy, [[3, 0, 0], [1, 2, 0], [0, 2, 1], [0, 0, 3]], atol=1e-5)
    np.testing.assert_allclose(self_loop_counts, 1 / 3, atol=1e-5)


@pytest.mark.parametrize("frame_count", [0, 2])
def test_search_too_few_frames_finds_no_path(frame_count):
    scores, search = np.zeros((frame_count, 3), np.float32), Viterbi(build_chain())
    search.feed(scores)
    log_likelihood, occupancy, _ = forward_backward(build_chain(), scores)
    assert search.get_final_scores().max() == log_likelihood == -np.inf
    assert not occupancy.any()


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: build_chain(columns=[0, 1, -1]),
        lambda: build_chain(self_loop_weights=[0]),
        lambda: build_chain(jump_sources=[0], jump_targets=[3], jump_weights=[0]),
        lambda: Viterbi(build_chain()).feed(np.zeros((4, 2), np.float32)),
        lambda: Viterbi(build_chain()).trace_path(3),
        lambda: DiagonalGmms([[1]], [[[0]]], [[[0]]]),
        lambda: DiagonalGmms([[1]], [[[0]]], [[[1]]]).compute_log_likelihoods(np.zeros((4, 2), np.float32)),
    ],
)
def test_kernels_invalid_arguments_raise_value_error(invalid_call):
    with pytest.raises(ValueError):
        invalid_call()
