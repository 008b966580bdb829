import shutil

import numpy as np
import pytest
import soundfile
from matplotlib.image import imread
from typer.testing import CliRunner

from ivrasv.cli.segment import app
from ivrasv.common.csv_io import read_csv
from ivrasv.errors import InputError
from ivrasv.softphone.voice import RecordedVoice


@pytest.fixture
def run_segment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write(
        "a 1.wav", np.pad(RecordedVoice.load_bundled("rms").render_text(tuple("407")), 2400), 8000
    )
    soundfile.write("short.wav", np.zeros(400), 8000)

    def run_command(rows, *options):
        (tmp_path / "list.csv").write_text(f"audio,text\n{rows}\n")
        result = CliRunner().invoke(app, ["list.csv", "--out", "out.csv", *options], catch_exceptions=False)
        return [row.cells for row in read_csv(tmp_path / "out.csv", ["audio"])], result.stderr

    return run_command


def test_segment_writes_one_row_per_word_in_order(run_segment):
    rows, warnings = run_segment("a 1.wav,four oh seven")
    assert [(row["audio"], row["token"]) for row in rows] == [("a 1.wav", unit) for unit in "407"]
    times = [float(row[edge]) for row in rows for edge in ("start", "end")]
    assert times == sorted(times)
    assert times[0] == pytest.approx(0.3, abs=0.15)
    assert not warnings


def test_segment_nwd_mode_uses_only_text_length(run_segment):
    rows, warnings = run_segment("a 1.wav,x y 1", "--mode", "nwd")
    assert ([row["token"] for row in rows], warnings) == (list("407"), "")


@pytest.mark.parametrize("mode", ["txt", "nwd"])
def test_segment_zero_dropped_from_every_text_is_detected(run_segment, mode):
    soundfile.write("b.wav", np.pad(RecordedVoice.load_bundled("rms").render_text(tuple("0719")), 2400), 8000)
    with pytest.raises(InputError, match=r'line 2: "b\.wav" has a spoken zero before "719"'):
        run_segment("b.wav,719\nb.wav,719\nshort.wav,719", "--mode", mode)
    for rows in "b.wav,719\na 1.wav,407\na 1.wav,407", "b.wav,719\nb.wav,719\nb.wav,0719", "b.wav,7 1 9":
        assert run_segment(rows, "--mode", mode)[0]


def test_segment_written_labels_round_trip_in_man_mode(run_segment):
    rows, _ = run_segment("a 1.wav,407", "--labels", "labs", "--plots", "plots")
    shutil.copy("labs/a 1.lab", ".")
    assert run_segment("a 1.wav,407", "--mode", "man")[0] == rows
    assert imread("plots/a 1.png").std() > 0.1


def test_segment_unreliable_rows_produce_warnings(run_segment):
    _, warnings = run_segment("a 1.wav,5 6 3\nshort.wav,1 2")
    assert "line 2" in warnings and "wrong-words" in warnings
    assert 'line 3: "short.wav" is too short' in warnings


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("gone.wav,1", [], "line 2: .*gone.wav"),
        ("a 1.wav,1", ["--mode", "man"], "line 2: .*a 1.lab"),
        ("a 1.wav,1", ["--out", "list.csv"], "overwrite"),
        ("a 1.wav,1", ["--units", "colours"], "digits or letters"),
        ("a 1.wav,1", ["--pack", "xx"], "not a language pack"),
    ],
)
def test_segment_invalid_input_reports_cause(run_segment, rows, options, message):
    with pytest.raises(InputError, match=message):
        run_segment(rows, *options)
