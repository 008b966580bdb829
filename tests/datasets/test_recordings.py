import pytest

from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.speech.pack import LanguagePack

DIGITS = LanguagePack.load("en").get_vocabulary("digits")


@pytest.mark.parametrize(
    "content",
    [
        "audio,speaker,sex,text\ncalls/é 1.wav,Zoë,f,4 0 7 1 9\n",
        "\ufeffAudio;Speaker;SEX;Text\r\ncalls\\é 1.wav;Zoë;Female;40719\r\n;;;\r\n",
        "March calls\n\ntext\tnote\taudio\tsex\tspeaker\nFour oh seven, one nine.\t\tcalls/é 1.wav\tF\tZoë",
        'sep=,\raudio, speaker, sex, text,,\r\r calls/é 1.wav , "Zoë", f, "4,0,7,1,9",,\r',
        "audio,speaker,sex,text\ncalls/e\u0301 1.wav,Zoe\u0308,f,'٤٠٧-١٩\naudio,speaker,sex,text\n",
    ],
)
def test_read_recordings_any_csv_dialect_gives_same_recording(write_file, tmp_path, content):
    (tmp_path / "calls").mkdir()
    (tmp_path / "calls/é 1.wav").touch()
    (recording,) = read_recordings(write_file(content), DIGITS)
    assert recording.audio.samefile(tmp_path / "calls/é 1.wav")
    assert (recording.speaker, recording.sex, recording.text) == ("Zoë", "f", tuple("40719"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("audio,text\na,1\n", 'no "speaker" column'),
        ("audio,speaker,text\n", "no rows"),
        ("audio,speaker,text,Text\na,b,1,2\n", 'two columns are named "text"'),
        ("audio,speaker,text\n\na,,1\n", 'line 3: "speaker" is empty'),
        ("audio,speaker,text\na,b,\n", "line 2: the text has 0 units"),
        ("audio,speaker,text\na,b,1 twelve\n", 'line 2: "twelve" is an unknown word'),
        ("audio,speaker,text\na,b,4,0,7\n", "line 2: has more cells"),
        ('audio,speaker,text\na,b,"1\nc,d,2\n', "line 2: .* not closed"),
        ("audio,speaker,text\na,b,40719.0\n", "line 2: .* saved as a number"),
        ("audio,speaker,text\na,b,4.07E+04\n", "line 2: .* saved as a number"),
        ("audio,speaker,text\na,b,40719\nc,d,4719\n", "line 3: .* leading zero"),
        ("audio,speaker,text\na,b,407190\nc,d,4719\ne,f,28536\n", "line 3: .* leading zero"),
        ("audio,speaker,text\na,b,40719\nc,d,4719\n" + "e,f,1\n" * 9, "line 3: .* leading zero"),
        ("audio,speaker,text\na,b,40\nc,d,47\ne,f,7\n", "line 4: .* leading zero"),
        ("audio,speaker,text\na,b,70719\nc,d,58536\nTotal,,129255\n", 'line 4: "speaker" is empty'),
        ("audio,speaker,text\na,1001.0,1\n", 'line 2: .* Save the column "speaker" as text'),
        ("audio;speaker;text\na;4,42079E+11;1\n", 'line 2: .* Save the column "speaker" as text'),
        ("audio,speaker,text\na,b,\x1b[32m1\n", r'line 2: "\\x1b\[32m1" is an unknown word'),
        ("audio,speaker,text\na,Zoë,1\n".encode("cp1252"), "not UTF-8"),
        ("audio,speaker,text\na,b,1\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_read_recordings_invalid_list_reports_location_and_cause(write_file, content, message):
    with pytest.raises(InputError, match=rf"list\.csv.*{message}"):
        read_recordings(write_file(content), DIGITS)


@pytest.mark.parametrize("texts", [("04719", "407"), ("40719", "4 0 7"), ("40719", "1", "2", "3")])
def test_read_recordings_unambiguous_text_lengths_are_accepted(write_file, texts):
    list_path = write_file("audio,speaker,text\n" + "".join(f"a,1e345678,{text}\n" for text in texts))
    parsed_texts = ["".join(recording.text) for recording in read_recordings(list_path, DIGITS)]
    assert parsed_texts == [text.replace(" ", "") for text in texts]


def test_read_recordings_whitespace_variants_give_one_speaker(write_file):
    list_path = write_file("audio,speaker,text\na,Li Na,1\nb,Li\xa0Na,1\nc,Li  Na,1\n")
    assert {recording.speaker for recording in read_recordings(list_path, DIGITS)} == {"Li Na"}


def test_read_recordings_without_vocabulary_splits_digits(write_file):
    joined, spaced = read_recordings(write_file("audio,speaker,text\na,b,Dial 407\nc,d,dial 4 0 7\n"))
    assert joined.text == spaced.text == ("dial", "4", "0", "7")


def test_recording_missing_audio_reports_row(write_file):
    (recording,) = read_recordings(write_file("audio,text\na.wav,1\n"), DIGITS, speaker_column=None)
    with pytest.raises(InputError, match=r"line 2: .*a\.wav"):
        recording.read()


@pytest.mark.parametrize(("row", "message"), [("a.wav,,1 2", "is empty"), ("a.wav,ann,1 2", "can't be read")])
def test_read_recordings_stops_at_first_invalid_row(tmp_path, row, message):
    text = f"audio,speaker,text\n{row}\n" + "a.wav,ann,1 2\n" * 10_000
    (tmp_path / "t.csv").write_bytes(text.encode() + b"\xff")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_recordings(tmp_path / "t.csv", require_audio=True)
