"""Golden scores. A changed score invalidates the thresholds that deployments have calibrated."""

import pytest

from tests.support.compatibility import RELEASE_DIRECTORY, read_release_json, score_trials

RELEASED_TRIALS = read_release_json("scores.json")
SCORE_TOLERANCE = 0.02
"""In units of log-likelihood ratio. The portable and the vectorised kernels differ by 0.0005."""


@pytest.mark.parametrize("recipe", RELEASED_TRIALS)
def test_bundled_recipe_reproduces_released_scores(tmp_path, recipe):
    """`default` has a newer calibration, so this supplies the released one as an operator's recalibration."""
    recipe_path = tmp_path / "recalibrated.toml"
    calibration_path = RELEASE_DIRECTORY / "default-calibration.json"
    recipe_path.write_text(f"base = 'default'\ndecision.recalibration = '{calibration_path}'\n")

    trials = score_trials(tmp_path, recipe_path if recipe == "default" else recipe)

    assert trials == [pytest.approx(trial, abs=SCORE_TOLERANCE) for trial in RELEASED_TRIALS[recipe]]
