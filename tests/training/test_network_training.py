import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from ivrasv.cli.errors import format_error
from ivrasv.cli.main import app
from ivrasv.common.progress import no_progress
from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.speech.audio import PCM_FULL_SCALE, RATE
from ivrasv.training.speaker.data_selection import load_training_speech, select_held_out_speakers
from ivrasv.training.speaker.transcoding import (
    check_amr_support,
    transcode_amr,
    transcode_gsm,
    transcode_opus,
)
from tests.support.speakers import (
    make_speaker,
    make_speakers,
    make_utterance,
    write_enrolment_recordings,
    write_recording_list,
)


@pytest.fixture
def recordings_path(tmp_path):
    rows = write_enrolment_recordings(tmp_path, make_speakers(90, 100, 110))
    return write_recording_list(tmp_path / "recordings.csv", rows)


def test_training_speech_excludes_held_out_speakers(recordings_path):
    recordings = read_recordings(recordings_path)

    held_out_speakers = select_held_out_speakers(recordings)
    training_speakers = set(load_training_speech(recordings, no_progress))

    assert held_out_speakers
    assert training_speakers == {recording.speaker for recording in recordings} - held_out_speakers


@pytest.mark.parametrize("command", [["language", "--out", "pack"], ["background", "--recipe", "paper"]])
def test_train_command_with_stereo_recording_requires_channel_flag(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    samples, _ = make_utterance(make_speaker("john"), "52", 0)
    soundfile.write("call.wav", np.column_stack((samples[::-1], samples)), RATE)
    filenames = ["call.wav"] * 5 + ["missing.wav"]
    write_recording_list(tmp_path / "calls.csv", [(filename, "john", "m", "52") for filename in filenames])
    arguments = ["train", *command, "calls.csv"]

    with pytest.raises(InputError, match=r"line 2: .*2 channels") as error_info:
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "--channel" in format_error(error_info.value)

    # With the flag, the command reads every stereo file and reaches the last row.
    with pytest.raises(InputError, match=r"line 7: .*missing\.wav"):
        CliRunner().invoke(app, [*arguments, "--channel", "2"], catch_exceptions=False)


@pytest.mark.parametrize("transcode", [transcode_amr, transcode_gsm, transcode_opus])
def test_transcoded_speech_keeps_its_length_and_level(transcode):
    samples, _ = make_utterance(make_speaker("john"), "52", 0)
    pcm = (samples * PCM_FULL_SCALE).astype(np.int16)

    transcoded = transcode(pcm, RATE, np.random.default_rng(0))

    assert (transcoded.shape, transcoded.dtype) == (pcm.shape, np.int16)
    assert not np.array_equal(transcoded, pcm)
    assert 0.5 < transcoded.std() / pcm.std() < 2


@pytest.mark.parametrize(
    ("script", "expected_cause"), [(None, "is not on PATH"), ("echo no handler >&2; exit 2", "2: no handler")]
)
def test_missing_amr_support_names_cause_and_packages(tmp_path, monkeypatch, script, expected_cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "sox").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "sox").chmod(0o755)

    with pytest.raises(InputError, match=f"{expected_cause}.*libsox-fmt-base"):
        check_amr_support()
