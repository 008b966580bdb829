import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import pickle, sys
import numpy as np
from ivrasv.kernels import convolution, filterbank, gmm
from ivrasv.speech.features import compute_mfcc

rng = np.random.default_rng(0)
frames = compute_mfcc(rng.normal(0, 0.1, 4000).astype(np.float32))
gmms = gmm.DiagonalGmms(np.full((5, 3), 1 / 3), frames[:15].reshape(5, 3, 39), np.full((5, 3, 39), 40))
layer = convolution.Convolution(rng.normal(0, 0.05, (3, 3, 13, 48)), np.zeros(48))
convolved = layer(rng.normal(size=(11, 3, 13)).astype(np.float32))
log_likelihoods = gmms.compute_log_likelihoods(frames)
pickle.dump((filterbank.INSTRUCTION_SET, frames, log_likelihoods, convolved), sys.stdout.buffer)
"""


def run_kernels(lane_count):
    environment = os.environ | {"KERNEL_LANES": str(lane_count)}
    return pickle.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment))


@pytest.mark.parametrize(("lane_count", "expected_names"), [(4, {"portable"}), (8, {"portable", "avx2"})])
def test_kernels_narrow_vectors_match_wide_vectors(lane_count, expected_names):
    name, *results = run_kernels(lane_count)
    assert name in expected_names
    for result, expected in zip(results, run_kernels(16)[1:], strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-3)
