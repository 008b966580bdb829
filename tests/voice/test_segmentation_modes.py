import numpy as np
import pytest

from ivrasv.common.progress import no_progress
from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.evaluation.scoring import enrol_speakers, score_trials
from ivrasv.outcome import Reason
from tests.support.speakers import (
    make_speaker,
    write_enrolment_recordings,
    write_recording,
    write_recording_list,
)
from tests.support.verifiers import VerifierHarness

JOHN = make_speaker("john")


@pytest.fixture
def enrolment_path(tmp_path):
    return write_recording_list(tmp_path / "enrol.csv", write_enrolment_recordings(tmp_path, [JOHN]))


@pytest.fixture
def trials_path(tmp_path):
    """A list of one trial, whose audio is 52907 and whose text is 52901."""
    audio, speaker, sex, _ = write_recording(tmp_path, JOHN, "52907", 3)
    return write_recording_list(tmp_path / "trials.csv", [(audio, speaker, sex, "5 2 9 0 1")])


def score_first_trial(harness, enrolment_path, trials_path):
    """Return john's model and the first trial's score."""
    verifier = harness.verifier
    enrolments = read_recordings(enrolment_path, verifier.segmenter.vocabulary)
    trials = read_recordings(trials_path, verifier.segmenter.vocabulary)
    models, cohort, _ = enrol_speakers(verifier, enrolments, False, None, no_progress)
    return models[JOHN.name], score_trials(verifier, models, cohort, trials, None, no_progress)[0]


@pytest.mark.parametrize(("mode", "expected_units"), [("txt", "52901"), ("nwd", "52907"), ("man", "52907")])
def test_test_mode_determines_token_units(
    make_paper_variant, enrolment_path, trials_path, mode, expected_units
):
    harness = make_paper_variant(segmentation={"test": mode})
    _, answer_score = score_first_trial(harness, enrolment_path, trials_path)
    assert "".join(token.unit for token in answer_score.tokens) == expected_units
    assert answer_score.rejection_reason is Reason.WRONG_WORDS


@pytest.mark.parametrize(("mode", "is_seven_enrolled"), [("txt", False), ("nwd", True), ("man", True)])
def test_enrolment_mode_determines_enrolled_units(make_paper_variant, trials_path, mode, is_seven_enrolled):
    model, _ = score_first_trial(
        make_paper_variant(segmentation={"enrolment": mode}), trials_path, trials_path
    )
    assert ("7" in model.ranking.units) == is_seven_enrolled


def test_only_stage_in_man_mode_requires_label_files(
    make_paper_variant, enrolment_path, trials_path, tmp_path
):
    (tmp_path / "john-100-52907-3.lab").unlink()
    harness = make_paper_variant(segmentation={"enrolment": "man"})
    _, answer_score = score_first_trial(harness, enrolment_path, trials_path)
    assert answer_score.llr is not None
    with pytest.raises(InputError, match=r"trials.csv, line 2: .*52907-3.lab"):
        score_first_trial(make_paper_variant(segmentation={"test": "man"}), enrolment_path, trials_path)


@pytest.mark.parametrize("mode", ["nwd", "man"])
def test_world_mode_changes_world_model(paper, mode):
    harness = VerifierHarness(segmentation={"world": mode})
    txt_world, world = paper.background.worlds["words"], harness.background.worlds["words"]
    assert any(not np.array_equal(txt_world[unit]["means"], world[unit]["means"]) for unit in txt_world)
    assert harness.is_target_scored_highest()
