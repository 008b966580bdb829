import json
import re

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from ivrasv.cli.evaluate import app
from ivrasv.common.csv_io import write_csv
from ivrasv.common.progress import no_progress
from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.evaluation.corpus import CorpusEvaluator
from ivrasv.evaluation.recalibration import recalibrate
from ivrasv.evaluation.trials import Trial, Trials
from ivrasv.voice.calibration import Calibration
from ivrasv.voice.decision import AnswerScore
from ivrasv.voice.verifier import Verifier
from tests.support.speakers import (
    DIGITS,
    make_speaker,
    make_speakers,
    write_enrolment_recordings,
    write_recording,
    write_recording_list,
)

VALID_SCORES = "claimed,score,kind\nana,2.5,target\nana,-1.25,impostor\nbo,,target\n"
TARGET_COUNT = 100
# These raw scores are higher than the bundled calibration expects of impostors.
RAW_IMPOSTOR_SCORES = np.random.default_rng(1).normal(2, 1, 3000)


def run_evaluate(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def write_scores(directory, content):
    (directory / "scores.csv").write_text(content)
    return directory / "scores.csv"


def test_unrecognised_file_error_lists_both_column_sets(tmp_path):
    scores_path = write_scores(tmp_path, VALID_SCORES.replace("claimed", "model"))
    with pytest.raises(InputError, match=r"speaker and text for a corpus, or claimed, score and kind"):
        run_evaluate(scores_path, "--out", tmp_path / "report.html")


def test_html_report_escapes_input_without_external_resources(tmp_path):
    scores_path = write_scores(tmp_path, VALID_SCORES.replace("ana", "<script>$x{{7*7}}") + "bo,1,<b>\n")
    assert "1 <b>, 1 impostor, 2 target" in run_evaluate(scores_path, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;$x{{7*7}}" in page
    assert not re.search(r'<script|<b>|href=|src="(?!data:)', page)
    assert "thresholds set a posteriori" in page
    summary = json.loads((tmp_path / "report.json").read_text())
    assert summary["groups"]["all"]["figures"]["eer"]["value"] == 0.5


def test_report_path_without_html_suffix_is_rejected(tmp_path):
    scores_path = write_scores(tmp_path, VALID_SCORES)
    with pytest.raises(InputError, match=r"must end in \.html"):
        run_evaluate(scores_path, "--out", scores_path)


def test_report_path_conflicting_with_recalibration_is_rejected(tmp_path):
    scores_path = write_scores(tmp_path, VALID_SCORES)
    with pytest.raises(InputError, match="would be overwritten"):
        run_evaluate(
            scores_path, "--out", tmp_path / "report.html", "--recalibrate", tmp_path / "report.json"
        )


def test_corpus_report_has_every_section(tmp_path):
    speakers = make_speakers(100)
    rows = write_enrolment_recordings(tmp_path, speakers)
    rows += [
        write_recording(tmp_path, speaker, text, 3)
        for speaker in speakers
        for text in ("52907", "81463", "30958")
    ]
    soundfile.write(tmp_path / "silence.wav", np.zeros(16000), 8000)
    (tmp_path / "silence.lab").write_text("0 20000000 sil")
    rows += [("silence.wav", "brief", "m", "1 2")]
    for index in range(3):
        soundfile.write(tmp_path / f"mute-{index}.wav", np.zeros(24000), 8000)
        (tmp_path / f"mute-{index}.lab").write_text("0 30000000 sil")
        rows += [(f"mute-{index}.wav", "mute", "m", "1 2 3 4 5")]
    write_recording_list(tmp_path / "recordings.csv", rows)
    (tmp_path / "labelled.toml").write_text(
        'base = "paper"\nsegmentation = {enrolment = "man", test = "man"}'
    )

    run_evaluate(tmp_path, "--recipe", tmp_path / "labelled.toml", "--out", tmp_path / "report.html")

    summary = json.loads((tmp_path / "report.json").read_text())
    assert list(summary["groups"]) == ["all", "women", "men"]
    assert summary["groups"]["women"]["trials"] == {"impostor": 10, "other-sex": 10, "target": 10}
    assert summary["groups"]["all"]["figures"]["eer"]["value"] < 0.2
    assert summary["enrolment"]["failures"] == {"mute": "no-speech"}
    assert summary["enrolment"]["too_little_speech"] == ["brief"]
    assert [len(merits) for merits in summary["enrolment"]["merits"].values()] == [10] * 4
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 2
    assert "<strong>1 of 5</strong>" in page
    assert "<td>mute</td><td>no-speech</td>" in page


@pytest.fixture
def isolated_word_rows(tmp_path):
    """Two repetitions of six digits, from each of two speakers."""
    return [
        write_recording(tmp_path, make_speaker(name), unit, repetition)
        for name in ("john", "rms")
        for unit in DIGITS[:6]
        for repetition in (0, 1)
    ]


def evaluate_corpus(directory, rows):
    verifier = Verifier.load("paper")
    recordings = read_recordings(
        write_recording_list(directory / "words.csv", rows), verifier.segmenter.vocabulary
    )
    return CorpusEvaluator(verifier, None, no_progress).run(recordings)


def test_corpus_of_isolated_words_gives_trials(tmp_path, isolated_word_rows):
    trials = evaluate_corpus(tmp_path, isolated_word_rows)
    assert ((trials.claimed == trials.callers) == (trials.kinds == "target")).all()
    assert trials.scores[trials.kinds == "target"].mean() > trials.scores[trials.kinds == "impostor"].mean()


def test_recording_listed_twice_is_not_tested_against_itself(tmp_path, isolated_word_rows):
    with pytest.raises(InputError, match="gives no target trials or no impostor trials"):
        evaluate_corpus(tmp_path, isolated_word_rows[::2] * 2)


def simulate_trials(verifier, raw_impostor_scores, speaker_count=20):
    """Return `TARGET_COUNT` target trials and then the impostor trials, as `verifier` would decide them."""
    raw_target_scores = np.random.default_rng(0).normal(6, 1, TARGET_COUNT)
    trials = []
    for kind, raw_scores in ("target", raw_target_scores), ("impostor", raw_impostor_scores):
        for index, raw_score in enumerate(raw_scores):
            llr = verifier.calibration.llr(raw_score) if verifier.calibration else raw_score
            decision = verifier.decide([AnswerScore(llr, None)], is_last=True)
            claimed = str(index % speaker_count)
            trials.append(
                Trial(round(llr, 4), kind, claimed, decision=decision.result, reason=decision.reason)
            )
    return Trials.from_trials(trials)


def load_recalibrated_verifier(directory, name, extra_toml=""):
    recipe_path = directory / f"{name}.toml"
    recipe_path.write_text(f'base = "paper"\ndecision.recalibration = "{name}.json"\n{extra_toml}')
    return Verifier.load(recipe_path)


@pytest.fixture(scope="module")
def paper_verifier():
    return Verifier.load("paper")


@pytest.fixture(scope="module")
def recalibrated_verifier(paper_verifier, tmp_path_factory):
    """The `paper` recipe with first.json, which the command fitted to `RAW_IMPOSTOR_SCORES`."""
    directory = tmp_path_factory.mktemp("recalibration")
    trials = simulate_trials(paper_verifier, RAW_IMPOSTOR_SCORES)
    rows = zip(trials.claimed, trials.scores, trials.decisions, trials.reasons, trials.kinds, strict=True)
    write_csv(directory / "calls.csv", ("claimed", "score", "decision", "reason", "kind"), rows)
    output_flags = "--out", directory / "report.html", "--recalibrate", directory / "first.json"
    run_evaluate(directory / "calls.csv", "--recipe", "paper", *output_flags)
    return load_recalibrated_verifier(directory, "first")


def test_recalibration_restores_false_accept_rate(paper_verifier, recalibrated_verifier):
    held_out_scores = np.random.default_rng(2).normal(2, 1, 10_000)
    rate_before, rate_after = (
        np.mean(simulate_trials(verifier, held_out_scores).decisions[TARGET_COUNT:] == "accept")
        for verifier in (paper_verifier, recalibrated_verifier)
    )
    assert rate_after <= 0.001 < 0.1 < rate_before


def test_recalibration_preserves_model_version(paper_verifier, recalibrated_verifier):
    assert recalibrated_verifier.version == paper_verifier.version


def test_recalibration_on_same_calls_is_idempotent(recalibrated_verifier, tmp_path):
    trials = simulate_trials(recalibrated_verifier, RAW_IMPOSTOR_SCORES)
    recalibrate(recalibrated_verifier, trials, tmp_path / "second.json")
    calibration = load_recalibrated_verifier(tmp_path, "second").calibration
    assert calibration.model_dump() == pytest.approx(recalibrated_verifier.calibration.model_dump(), abs=0.01)


def test_scores_from_other_calibration_are_rejected(paper_verifier, recalibrated_verifier, tmp_path):
    trials = simulate_trials(paper_verifier, RAW_IMPOSTOR_SCORES)
    with pytest.raises(InputError, match="would not have made these decisions"):
        recalibrate(recalibrated_verifier, trials, tmp_path / "second.json")


def test_overwriting_current_recalibration_is_rejected(recalibrated_verifier):
    trials = simulate_trials(recalibrated_verifier, RAW_IMPOSTOR_SCORES)
    with pytest.raises(InputError, match="is the recipe's current recalibration"):
        recalibrate(recalibrated_verifier, trials, recalibrated_verifier.recipe.decision.recalibration)


def test_recalibration_of_other_recipe_is_rejected(recalibrated_verifier):
    directory = recalibrated_verifier.recipe.path.parent
    with pytest.raises(InputError, match="another recipe"):
        load_recalibrated_verifier(directory, "first", "combination.drop_outliers = 1")


def test_uncalibrated_recipe_is_calibrated_from_raw_scores(tmp_path):
    extra_toml = "combination.drop_outliers = 1"
    (tmp_path / "custom.toml").write_text(f'base = "paper"\n{extra_toml}')
    verifier = Verifier.load(tmp_path / "custom.toml", allow_uncalibrated=True)
    trials = simulate_trials(verifier, RAW_IMPOSTOR_SCORES)
    recalibrate(verifier, trials, tmp_path / "custom.json")
    expected = Calibration.fit(trials.scores[:TARGET_COUNT], trials.scores[TARGET_COUNT:])
    assert load_recalibrated_verifier(tmp_path, "custom", extra_toml).calibration == expected


@pytest.mark.parametrize(
    ("impostor_count", "speaker_count", "message"),
    [(100, 20, "300 impostor trials"), (3000, 4, "10 distinct target speakers")],
)
def test_too_few_trials_or_speakers_write_no_file(
    paper_verifier, tmp_path, impostor_count, speaker_count, message
):
    trials = simulate_trials(paper_verifier, RAW_IMPOSTOR_SCORES[:impostor_count], speaker_count)
    with pytest.raises(InputError, match=message):
        recalibrate(paper_verifier, trials, tmp_path / "recalibration.json")
    assert not (tmp_path / "recalibration.json").exists()
