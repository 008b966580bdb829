import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.voice.calibration import read_calibrations, write_calibrations
from ivrasv.voice.conditions import IMPOSTOR_QUANTILE, ConditionModel, ConditionTerm
from tests.support.verifiers import IDENTITY_CALIBRATION

MODEL = ConditionModel({"snr_db": ConditionTerm(coefficient=0.02, mean=25, minimum=10, maximum=35)})


def test_fitted_model_equalises_false_accept_rates_of_conditions():
    rng = np.random.default_rng(0)
    snrs_db = rng.choice([10.0, 22.0, 35.0], 30_000)
    scores = rng.normal(size=len(snrs_db)) * np.exp(0.02 * (snrs_db - 35))
    conditions = [{"snr_db": snr_db, "irrelevant": rng.normal()} for snr_db in snrs_db]

    model = ConditionModel.fit(scores, conditions)

    scaled_scores = np.array(list(map(model.scale_score, scores, conditions, strict=True)))
    is_accepted = scaled_scores > np.quantile(scaled_scores, IMPOSTOR_QUANTILE)
    rates = [is_accepted[snrs_db == snr_db].mean() for snr_db in (10, 22, 35)]
    assert rates == pytest.approx([0.01] * 3, abs=0.003)
    assert model.root["irrelevant"].coefficient == pytest.approx(0, abs=0.03)


@given(st.floats(0.01, 10), st.floats(-1e6, 1e6))
def test_extreme_condition_scales_score_no_further_than_training_range(score, snr_db):
    lowest, highest = (MODEL.scale_score(score, {"snr_db": limit}) for limit in (35, 10))
    assert lowest <= MODEL.scale_score(score, {"snr_db": snr_db}) <= highest


def test_recalibration_keeps_condition_model_in_its_file(tmp_path):
    calibration = IDENTITY_CALIBRATION.model_copy(update={"conditions": MODEL})
    write_calibrations(tmp_path / "calibration.json", {"key": calibration.compose(IDENTITY_CALIBRATION)})
    assert read_calibrations(tmp_path / "calibration.json")["key"].conditions == MODEL


def test_margin_gives_threshold_of_lower_rate():
    calibration = IDENTITY_CALIBRATION.model_copy(update={"tail_scale": 1.5})
    assert calibration.add_margin(2).threshold(0.002) == pytest.approx(calibration.threshold(0.001))
