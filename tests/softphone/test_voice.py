import numpy as np
import pytest
import soundfile

from ivrasv.errors import InputError
from ivrasv.softphone.voice import RecordedVoice, list_bundled_voices
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.segmenter import Segmenter

DIGITS = LanguagePack.load().get_vocabulary("digits")
TWO_SPEAKER_CSV = "Audio;Speaker;Text\n7_a.wav;a;seven\n\noh.wav;b;0\n"


@pytest.fixture
def voice_directory(tmp_path):
    recordings = RecordedVoice.load_bundled("cori").recordings
    files = {"7_a.wav": recordings["7"][0], "Seven-2.flac": recordings["7"][1], "oh.wav": recordings["0"][0]}
    for filename, samples in files.items():
        soundfile.write(tmp_path / filename, samples, 8000)
    (tmp_path / "notes.txt").write_text("not a word")
    return tmp_path


@pytest.mark.parametrize("name", list_bundled_voices())
def test_bundled_voice_renders_six_distinct_recordings_per_digit(name):
    voice = RecordedVoice.load_bundled(name)
    for unit in DIGITS.units:
        assert len({voice.render_text((unit,)).tobytes() for _ in range(6)}) == 6


@pytest.mark.parametrize(
    ("name", "unit_set"), [*((name, "digits") for name in list_bundled_voices()), ("john", "letters")]
)
def test_bundled_recordings_pass_text_check(name, unit_set):
    """Otherwise the demo and the manual's calls would fail whenever a password used that recording."""
    segmenter = Segmenter(LanguagePack.load(), unit_set)
    recordings = RecordedVoice.load_bundled(name).recordings
    rejected_recordings = [
        (unit, index)
        for unit in segmenter.units
        for index, samples in enumerate(recordings[unit])
        if segmenter.segment_audio(np.pad(samples, 2400), [unit]).rejection_reason
    ]
    assert rejected_recordings == []


def test_skip_enrolment_recordings_omits_first_four_recordings():
    enrolment_voice = RecordedVoice.load_bundled("john")
    verification_voice = RecordedVoice.load_bundled("john").skip_enrolment_recordings()
    enrolled_audio = {enrolment_voice.render_text(("5",)).tobytes() for _ in range(4)}
    assert enrolled_audio.isdisjoint(verification_voice.render_text(("5",)).tobytes() for _ in range(30))


def test_load_without_csv_takes_units_from_filenames(voice_directory):
    recordings = RecordedVoice.load(voice_directory, DIGITS).recordings
    assert {unit: len(repetitions) for unit, repetitions in recordings.items()} == {"7": 2, "0": 1}


def test_load_with_csv_reads_only_selected_speaker(voice_directory):
    (voice_directory / "recordings.csv").write_text(TWO_SPEAKER_CSV)
    assert list(RecordedVoice.load(voice_directory, DIGITS, "b").recordings) == ["0"]


@pytest.mark.parametrize("speaker", [None, "c"])
def test_load_without_listed_speaker_names_speaker_parameter(voice_directory, speaker):
    (voice_directory / "recordings.csv").write_text(TWO_SPEAKER_CSV)
    with pytest.raises(InputError, match="select one of its speakers") as error:
        RecordedVoice.load(voice_directory, DIGITS, speaker)
    assert error.value.parameter == "speaker"


def test_require_units_with_missing_unit_names_unit(voice_directory):
    with pytest.raises(InputError, match='no recording of "1"'):
        RecordedVoice.load(voice_directory, DIGITS).require_units(DIGITS.units)


def test_load_with_empty_file_names_file(voice_directory):
    (voice_directory / "3.wav").write_bytes(b"")
    with pytest.raises(InputError, match=r"3\.wav.* empty"):
        RecordedVoice.load(voice_directory, DIGITS)
