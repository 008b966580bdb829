import pytest

from ivrasv.datasets.htk_labels import read_labels, write_labels
from ivrasv.errors import InputError
from ivrasv.speech.answer import Token
from ivrasv.speech.pack import LanguagePack

DIGITS = LanguagePack.load("en").get_vocabulary("digits")


def test_labels_round_trip(tmp_path):
    tokens = (Token("4", 0, 61), Token("0", 61, 6003))
    write_labels(tmp_path / "a.lab", tokens)
    assert read_labels(tmp_path / "a.lab", DIGITS) == tokens


def test_read_labels_silence_and_scores_are_ignored(write_file):
    htk_path = write_file("0 2600000 sil\r\n2600000 6100000 FOUR -2031.5\r\n.\r\n", "b.lab")
    assert read_labels(htk_path, DIGITS) == (Token("4", 25, 60),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0.25 0.61 4", "100 ns"),
        ("2000 4880 4", "less than a frame"),
        ("0 900000 40", "several units"),
        ("0 900000 4\n500000 1900000 0", "line 2: .* before"),
    ],
)
def test_read_labels_invalid_line_reports_cause(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_file(content, "a.lab"), DIGITS)
