import subprocess

import numpy as np
import pytest
import soundfile
import soxr
from scipy import signal

from ivrasv.errors import InputError
from ivrasv.speech.audio import AudioTooLongError, decode_audio, decode_pcm16, encode_pcm16, read_audio


def make_chirp(rate=8000, seconds=2):
    return 0.3 * signal.chirp(np.arange(seconds * rate) / rate, 300, seconds, 900)


def correlate_with_chirp(samples):
    return signal.correlate(samples, make_chirp()).max() / np.square(make_chirp()).sum()


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [
        ("café 1.WAV", 44100, "PCM_24"),
        ("a.wav", 8000, "ULAW"),
        ("a.wav", 8000, "GSM610"),
        ("a.flac", 16000, None),
        ("a.mp3", 22050, None),
        ("a.ogg", 48000, "VORBIS"),
        ("a.ogg", 48000, "OPUS"),
    ],
)
def test_read_audio_common_formats_decode_to_same_signal(tmp_path, name, rate, subtype):
    soundfile.write(tmp_path / name, make_chirp(rate), rate, subtype)
    samples = read_audio(tmp_path / name)
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(16000, abs=400)
    assert correlate_with_chirp(samples) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("suffix", "sox_format", "rate"),
    [
        ("ulaw", "ul", 8000),
        ("alaw", "al", 8000),
        ("sln", "s16", 8000),
        ("sln16", "s16", 16000),
        ("gsm", "gsm", 8000),
    ],
)
def test_read_audio_headerless_formats_are_identified_by_extension(
    tmp_path, program, suffix, sox_format, rate
):
    soundfile.write(tmp_path / "a.wav", make_chirp(rate), rate)
    subprocess.run(
        [program("sox"), tmp_path / "a.wav", "-t", sox_format, tmp_path / f"a.{suffix}"], check=True
    )
    assert correlate_with_chirp(read_audio(tmp_path / f"a.{suffix}")) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("gains", [(1, 1), (0, 1), (1, -1)])
def test_read_audio_mono_saved_as_stereo_needs_no_channel(tmp_path, gains):
    soundfile.write(tmp_path / "a.wav", np.outer(make_chirp(), gains), 8000)
    assert np.abs(read_audio(tmp_path / "a.wav")) == pytest.approx(np.abs(make_chirp()), abs=1e-3)


def test_read_audio_differing_channels_require_valid_channel(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.column_stack((make_chirp()[::-1], make_chirp())), 8000)
    assert read_audio(tmp_path / "a.wav", channel=2) == pytest.approx(make_chirp(), abs=1e-3)
    with pytest.raises(InputError, match="2 channels that differ") as error:
        read_audio(tmp_path / "a.wav")
    assert error.value.parameter == "channel"
    with pytest.raises(InputError, match="no channel 3"):
        read_audio(tmp_path / "a.wav", channel=3)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.aiff", "a.au", "a.nist", "a.w64"])
def test_read_audio_truncated_file_is_rejected(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, make_chirp() + np.random.default_rng(0).normal(0, 0.05, 16000), 8000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=f"{name}.* truncated"):
        read_audio(path)


@pytest.mark.parametrize(
    ("create_file", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("audio,text\n" * 99), "not audio"),
        (lambda path: soundfile.write(path, [], 8000), "no samples"),
        (lambda path: soundfile.write(path, [0.0], 4000), "4000 Hz"),
        (lambda path: soundfile.write(path, [np.nan], 8000, "FLOAT"), "NaN or infinite"),
        (lambda path: soundfile.write(path, make_chirp() * 32768, 8000, "FLOAT"), "Scale them"),
        (lambda path: soundfile.write(path, np.zeros(601 * 8000), 8000, format="FLAC"), "over 600 s"),
    ],
)
def test_read_audio_invalid_file_reports_cause(tmp_path, create_file, cause):
    create_file(tmp_path / "a.wav")
    with pytest.raises(InputError, match=cause):
        read_audio(tmp_path / "a.wav")


ID3_TAG = b"ID3\3\0\0\0\1\0\0" + b"\0" * 16384


def encode_audio(tmp_path, name, samples, rate=8000):
    soundfile.write(tmp_path / name, samples, rate)
    return (tmp_path / name).read_bytes()


@pytest.mark.parametrize("declared_bytes", [0, 8000])
def test_read_audio_unfinalised_wav_suggests_working_remedy(tmp_path, program, declared_bytes):
    content = bytearray(encode_audio(tmp_path, "a.wav", make_chirp()))
    content[4:8], content[40:44] = (
        (declared_bytes + 36).to_bytes(4, "little"),
        declared_bytes.to_bytes(4, "little"),
    )
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=r"more audio than its header states.*sox --ignore-length"):
        read_audio(tmp_path / "a.wav")
    subprocess.run([program("sox"), "--ignore-length", "a.wav", "b.wav"], cwd=tmp_path, check=True)
    assert read_audio(tmp_path / "b.wav") == pytest.approx(make_chirp(), abs=1e-3)


def test_decode_audio_mp3_with_underestimated_length_is_rejected(tmp_path):
    noise_then_chirp = np.r_[np.random.default_rng(0).normal(0, 0.2, 11025), make_chirp(44100, 4)]
    content = encode_audio(tmp_path, "a.mp3", noise_then_chirp, 44100)
    without_xing = content[content.index(content[:2], 100) :]
    with pytest.raises(InputError, match="more audio than its header states"):
        decode_audio(without_xing, "a.mp3")


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_decode_audio_trailing_tag_is_ignored(tmp_path, name):
    content = encode_audio(tmp_path, name, make_chirp()) + ID3_TAG[:10] + b"cover" * 3000
    assert len(decode_audio(content, name)) == 16000


def test_decode_audio_truncated_mp3_with_large_tag_is_rejected(tmp_path):
    content = encode_audio(tmp_path, "a.mp3", make_chirp(44100), 44100)
    assert len(decode_audio(ID3_TAG + content, "a.mp3")) == 16000
    with pytest.raises(InputError, match="truncated"):
        decode_audio(ID3_TAG + content[: len(content) // 2], "a.mp3")


def test_decode_audio_differing_channels_with_dc_offset_require_channel(tmp_path):
    content = encode_audio(tmp_path, "a.wav", np.column_stack((make_chirp()[::-1], make_chirp())) / 10 + 0.1)
    with pytest.raises(InputError, match="2 channels that differ"):
        decode_audio(content, "a.wav")


def test_decode_audio_content_overrides_raw_extension(tmp_path):
    assert decode_audio(encode_audio(tmp_path, "a.au", make_chirp()), "a.ulaw") == pytest.approx(
        make_chirp(), abs=1e-3
    )
    with pytest.raises(InputError, match="is not GSM"):
        decode_audio(encode_audio(tmp_path, "a.wav", make_chirp())[44:], "a.gsm")


@pytest.mark.parametrize(("shape", "rate"), [((16001, 1), 8000), ((192_000, 8), 192_000)])
def test_decode_audio_max_seconds_limits_total_sample_count(tmp_path, shape, rate):
    with pytest.raises(AudioTooLongError, match=r"a\.flac"):
        decode_audio(encode_audio(tmp_path, "a.flac", np.zeros(shape), rate), "a.flac", max_seconds=2)


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.mp3"])
def test_read_audio_block_resampling_matches_whole_file_resampling(tmp_path, name):
    soundfile.write(tmp_path / name, np.outer(make_chirp(44100, 5), (1, 0.5)), 44100)
    expected = soxr.resample(soundfile.read(tmp_path / name, dtype="float32")[0][:, 0], 44100, 8000)
    np.testing.assert_allclose(read_audio(tmp_path / name), expected, atol=1e-6)


def test_encode_pcm16_rounds_and_clips():
    samples = np.array([0.4 / 32768, 0.6 / 32768, -0.5, 1, 2, -2], np.float32)
    assert encode_pcm16(samples).tolist() == [0, 1, -16384, 32767, 32767, -32768]


def test_pcm16_every_value_round_trips():
    data = np.arange(-32768, 32768).astype("<i2").tobytes()
    assert encode_pcm16(decode_pcm16(data)).tobytes() == data


def test_decode_pcm16_trailing_byte_is_ignored():
    assert decode_pcm16(b"\x00\x40\x7f").tolist() == [0.5]


@pytest.mark.parametrize(("name", "channel_count"), [("a.wav", 9), ("a.ogg", 255)])
def test_decode_audio_with_too_many_channels_is_rejected(tmp_path, name, channel_count):
    with pytest.raises(InputError, match=f"has {channel_count} channels, and the limit is 8"):
        decode_audio(encode_audio(tmp_path, name, np.zeros((800, channel_count))), name)


def test_read_audio_from_endless_device_is_rejected(monkeypatch):
    monkeypatch.setattr("ivrasv.speech.audio.MAX_AUDIO_BYTES", 1 << 20)
    with pytest.raises(InputError, match="is over 1 MB"):
        read_audio("/dev/zero")
