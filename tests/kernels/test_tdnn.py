import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.kernels.tdnn import TdnnLayer, TdnnStream

rng = np.random.default_rng(0)
WEIGHTS = [
    (rng.normal(0, 0.2, (3 * input_size, output_size)), rng.normal(size=output_size), dilation)
    for input_size, output_size, dilation in [(5, 40, 1), (40, 40, 4), (40, 7, 20)]
]
LAYERS = [TdnnLayer(*parameters) for parameters in WEIGHTS]
ROWS = rng.normal(size=(100, 5)).astype(np.float32)


def test_tdnn_matches_numpy_reference():
    x = ROWS
    for weights, bias, dilation in WEIGHTS:
        taps = np.hstack([np.pad(x, ((lag * dilation, 0), (0, 0)))[: len(x)] for lag in (2, 1, 0)])
        y = np.maximum(taps @ weights + bias, 0)
        x = x + y if x.shape == y.shape else y
    assert np.linalg.norm(TdnnStream(LAYERS).feed(ROWS) - x) < 5e-4 * np.linalg.norm(x)


@given(st.lists(st.integers(0, 100), max_size=20))
def test_tdnn_chunked_input_matches_whole_input(split_indices):
    stream = TdnnStream(LAYERS)
    chunks = [stream.feed(chunk) for chunk in np.split(ROWS, sorted(split_indices))]
    assert np.array_equal(np.concatenate(chunks), TdnnStream(LAYERS).feed(ROWS))


def test_tdnn_mismatched_layer_sizes_are_rejected():
    with pytest.raises(ValueError, match="layer 1 must have 7 inputs"):
        TdnnStream(LAYERS[::-1])
