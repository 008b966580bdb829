import math

import pytest

from ivrasv.common.csv_io import write_csv
from ivrasv.errors import InputError
from ivrasv.evaluation.trials import read_scores

VALID_SCORES = "claimed,score,kind\nana,2.5,target\nana,-1.25,impostor\nbo,,target\n"


def parse_scores(directory, content):
    (directory / "scores.csv").write_text(content)
    return read_scores(directory / "scores.csv")


def join_scores(directory, score_rows, trial_rows):
    write_csv(directory / "scores.csv", ("audio", "claimed", "text", "score"), score_rows)
    write_csv(directory / "trials.csv", ("audio", "claimed", "text", "kind"), trial_rows)
    return read_scores(directory / "scores.csv", directory / "trials.csv")


@pytest.mark.parametrize(
    "content",
    [
        VALID_SCORES,
        "Labelled calls\n\nKind;Claimed;Score\nTarget;ana;2,5\nImposter;ana;−1,25\n;;\nGenuine;bo;\n",
        "claimed\tscore\tkind\r\nana\t2.5E0\tTRUE\r\nana\t-1.25\tFALSE\r\nbo\t-inf\tTRUE\r\n",
    ],
)
def test_spreadsheet_dialects_give_same_trials(tmp_path, content):
    trials = parse_scores(tmp_path, content)
    assert trials.scores.tolist() == [2.5, -1.25, -math.inf]
    assert trials.kinds.tolist() == ["target", "impostor", "target"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_SCORES.replace("2.5", "high"), 'line 2: "high" is not a score'),
        (VALID_SCORES.replace("2.5", "nan"), 'line 2: "nan" is not a score'),
        (VALID_SCORES.replace("2.5", '"2,500"'), "line 2: .* has a comma"),
        (VALID_SCORES.replace("impostor", "target"), 'no trial whose kind is "impostor"'),
        (VALID_SCORES + "bo,1,Targets\n", 'line 5: "targets" would count as a separate kind. Write "target"'),
        (VALID_SCORES + "1001.0,1,target\n", "line 5: .* saved as a number"),
        ("claimed,score,kind\nana,1,1\nana,0,0\n", "no trial whose kind .* It has '0', '1'"),
        (VALID_SCORES + "bo,1,\n", 'line 5: "kind" is empty'),
        ("claimed,score,kind,decision\nana,1,target,yes\n", '"yes" is not a decision'),
    ],
)
def test_invalid_scores_file_error_names_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        parse_scores(tmp_path, content)


def test_missing_kind_column_error_names_trials_parameter(tmp_path):
    with pytest.raises(InputError, match='has no "kind" column') as error_info:
        parse_scores(tmp_path, VALID_SCORES.replace("kind", "note"))
    assert error_info.value.parameter == "trials"


def test_trial_without_score_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"trials.csv, line 2: .*scores.csv has no row"):
        join_scores(tmp_path, [("1.wav", "ana", "1", 0)], [("2.wav", "ana", "1", "target")])


def test_trial_with_conflicting_scores_is_rejected(tmp_path):
    score_rows = [("1.wav", "ana", "1", score) for score in (0, 0.0, 1)]
    with pytest.raises(InputError, match=r"scores.csv, line 4: gives the trial on line 2 another score"):
        join_scores(tmp_path, score_rows, [("1.wav", "ana", "1", "target")])
