import numpy as np
import pytest
import soundfile

from ivrasv.common.csv_io import write_csv
from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.outcome import Reason
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.audio import RATE
from ivrasv.speech.segmenter import Segmenter
from ivrasv.training.acoustic.packs import train_language

WORDS_BY_DIGIT = {"1": "un", "4": "quatre", "6": "six"}
COLUMNS = ["audio", "speaker", "text"]
LAST_TRAINING_SPEAKER = "arabic-22"


@pytest.fixture(scope="module")
def recordings_path(tmp_path_factory):
    """List two voices' recordings of three English digits, labelled with French words."""
    directory = tmp_path_factory.mktemp("words")
    rows = []
    for speaker in ("rms", "slt"):
        for digit, word in WORDS_BY_DIGIT.items():
            for index, samples in enumerate(RecordedVoice.load_bundled(speaker).recordings[digit][1:6]):
                filename = f"{speaker}-{word}-{index}.wav"
                soundfile.write(directory / filename, np.pad(samples, 1600), RATE)
                rows.append((filename, speaker, word))
    write_csv(directory / "recordings.csv", COLUMNS, rows)
    return directory / "recordings.csv"


def assert_recognises_held_out_recordings(segmenter):
    samples = np.pad(RecordedVoice.load_bundled("rms").render_text(tuple("641")), 2400)
    text = ("six", "quatre", "un")
    answer = segmenter.segment_audio(samples, text, "nwd")
    assert tuple(token.unit for token in answer.tokens) == text
    assert answer.rejection_reason is None
    assert segmenter.segment_audio(samples, text[::-1]).rejection_reason is Reason.WRONG_WORDS


def test_train_language_with_lexicon_uses_its_pronunciations(recordings_path, tmp_path):
    lexicon_path = tmp_path / "custom-lexicon.txt"
    lexicon_path.write_text("un w a n\nquatre f o r\nsix s i k s\nsept s e t\n")

    pack = train_language(recordings_path, tmp_path / "pack", lexicon_path)

    assert pack.lexicon["six"] == (("s", "i", "k", "s"),)
    assert_recognises_held_out_recordings(Segmenter(pack, "words"))


@pytest.mark.slow
@pytest.mark.timeout(1500)  # Muon uses bfloat16, which is slow on a CPU without instructions for it.
def test_train_language_with_steps_trains_both_acoustic_models(recordings_path, tmp_path):
    pack = train_language(recordings_path, tmp_path, step_count=300)

    assert Segmenter(pack, "words").acoustic == "neural"
    for acoustic in ("gaussian", "neural"):
        assert_recognises_held_out_recordings(Segmenter(pack, "words", acoustic))


def test_train_language_with_word_missing_from_lexicon_reports_row(recordings_path, tmp_path):
    lexicon_path = tmp_path / "custom-lexicon.txt"
    lexicon_path.write_text("un w a n\n")

    with pytest.raises(InputError, match='line 7: "quatre" is not in'):
        train_language(recordings_path, tmp_path, lexicon_path)


@pytest.mark.corpora
def test_train_language_on_arabic_digits_recognises_held_out_speakers(corpora, tmp_path):
    recordings = [
        recording
        for recording in read_recordings(corpora / "arabic-words/recordings.csv")
        if recording.text[0].isdigit() and recording.audio.stem[-2:] <= "03"
    ]
    training_rows = [
        (recording.audio, recording.speaker, recording.text[0])
        for recording in recordings
        if recording.speaker <= LAST_TRAINING_SPEAKER
    ]
    write_csv(tmp_path / "train.csv", COLUMNS, training_rows)

    segmenter = Segmenter(train_language(tmp_path / "train.csv", tmp_path / "ar"))

    is_correct = []
    for recording in recordings:
        if recording.speaker > LAST_TRAINING_SPEAKER:
            [token] = segmenter.segment_audio(recording.read(), "0", "nwd").tokens
            is_correct.append((token.unit,) == segmenter.vocabulary.parse(recording.text[0]))
    print(f"{np.mean(is_correct):.1%} of {len(is_correct)}")
    assert np.mean(is_correct) > 0.9
