"""Fuzz targets and seeds for the parsers of files and HTTP values, which may raise only one error type."""

import io
import math
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import soundfile

from ivrasv.common.csv_io import iter_csv_rows
from ivrasv.daemon.settings import load_settings
from ivrasv.datasets.htk_labels import read_labels
from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import ConfigError, InputError
from ivrasv.evaluation.trials import read_scores
from ivrasv.services.webhook_client import parse_retry_after
from ivrasv.speech.audio import RATE, decode_audio
from ivrasv.speech.lexicon import read_lexicon
from ivrasv.speech.vocabulary import Vocabulary
from ivrasv.store.journal_file import parse_journal
from ivrasv.store.keys import KEY_BYTES, parse_master_key
from ivrasv.voice.inference.graph import parse_graph
from tests.fuzz.target import FuzzTarget
from tests.support.legs import make_tone

VOCABULARY = Vocabulary(tuple("0123456789"), {"oh": "0", "four": "4"})
KEYRING = SimpleNamespace(store_id="store", global_key=parse_master_key(b"00" * KEY_BYTES, "key"))
AUDIO_NAMES = ("a", "a.gsm", "a.sln16", "a.ulaw")
MAX_AUDIO_SECONDS = 30


@contextmanager
def _write_temporary_file(content):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input")
        path.write_bytes(content)
        yield path


def fuzz_recording_list(data):
    with _write_temporary_file(data) as path:
        with suppress(InputError):
            list(iter_csv_rows(path, ["audio", "text"]))
        with suppress(InputError):
            read_recordings(path, VOCABULARY)


def fuzz_scores(data):
    with _write_temporary_file(data) as path, suppress(InputError):
        read_scores(path)


def fuzz_audio(data):
    """The first byte selects the file name, whose suffix identifies a headerless format."""
    name = AUDIO_NAMES[sum(data[:1]) % len(AUDIO_NAMES)]
    with suppress(InputError):
        assert np.isfinite(decode_audio(data[1:], name, None, MAX_AUDIO_SECONDS)).all()


def fuzz_labels(data):
    with _write_temporary_file(data) as path, suppress(InputError):
        read_labels(path, VOCABULARY)


def fuzz_lexicon(data):
    with _write_temporary_file(data) as path, suppress(InputError):
        read_lexicon(path)


def fuzz_text(data):
    with suppress(InputError):
        assert set(VOCABULARY.parse(data.decode(errors="replace"))) <= set(VOCABULARY.units)


def fuzz_settings(data):
    with _write_temporary_file(data) as path, suppress(ConfigError):
        load_settings(path)


def fuzz_retry_after(data):
    delay_seconds = parse_retry_after(data.decode("latin-1"), 1e9)
    assert delay_seconds is None or 0 <= delay_seconds < math.inf


def fuzz_journal(data):
    parse_journal(data, KEYRING)


def fuzz_onnx_graph(data):
    with suppress(ValueError):
        parse_graph(data)


def _make_audio_seeds():
    seeds = [bytes([index]) + b"\xd8" * 66 for index in range(1, len(AUDIO_NAMES))]
    for file_format in "WAV", "FLAC", "OGG", "MP3", "AIFF", "AU", "NIST":
        stream = io.BytesIO()
        soundfile.write(stream, make_tone(440, 0.05), RATE, format=file_format)
        seeds.append(b"\0" + stream.getvalue())
    return seeds


def _make_onnx_seeds():
    def encode_field(number, *parts):
        content = b"".join(parts)
        return bytes([number << 3 | 2, len(content)]) + content

    tensor = b"\x08\x02\x10\x01" + encode_field(8, b"w") + encode_field(9, bytes(8))
    integer_attribute = encode_field(5, encode_field(1, b"axis"), b"\x18\x01\xa0\x01\x02")
    float_attribute = encode_field(5, encode_field(1, b"alpha"), b"\x15\0\0\x80\x3f\xa0\x01\x01")
    node = encode_field(1, b"x") + encode_field(2, b"y") + encode_field(4, b"Add")
    graph = [
        encode_field(1, node, integer_attribute, float_attribute),
        encode_field(5, tensor),
        encode_field(11, encode_field(1, b"x")),
        encode_field(12, encode_field(1, b"y")),
    ]
    return [encode_field(7, *graph)]


FILE_TARGETS = {
    "recording_list": FuzzTarget(
        fuzz_recording_list,
        [
            b'audio,speaker,sex,text\r\ninput,1001,f,"4 oh 7"\r\n',
            "\ufeffsep=;\naudio;speaker;text;start;end\ninput;'=1;12;0.5;1.5\n".encode("utf-16-le"),
        ],
    ),
    "scores": FuzzTarget(
        fuzz_scores,
        [
            b"claimed,caller,kind,sex,score,decision,call_id\n1,1,target,m,2.5,accept,a\n1,2,impostor,f,-inf,,b\n"
        ],
    ),
    "audio": FuzzTarget(fuzz_audio, _make_audio_seeds()),
    "labels": FuzzTarget(fuzz_labels, [b"0 1000000 sil\n1000000 4000000 four -3.5\n4000000 6000000 7\n"]),
    "lexicon": FuzzTarget(fuzz_lexicon, [b";;; comment\nzero Z IH1 R OW0\nzero(2) Z IY1 R OW0 # variant\n"]),
    "text": FuzzTarget(fuzz_text, ["four oh 7-1 \u0669".encode(), b"4.7e+11"]),
    "settings": FuzzTarget(
        fuzz_settings,
        [
            b'data = "d"\nhttp.listen = "[::1]:80"\n[lockout]\nfailures = 5\n[telephony.sip]\n'
            b'rtp_ports = [2000, 2010]\ntransfer.accept = "sip:1@h"\n'
            b'[[telephony.peers]]\naddresses = ["10.0.0.0/8"]\nown_pbx = true\n'
        ],
    ),
    "retry_after": FuzzTarget(fuzz_retry_after, [b"120", b"Fri, 31 Dec 2027 23:59:59 GMT"]),
    "journal": FuzzTarget(
        fuzz_journal,
        [
            b'{"store":"store","action":"begin"}\n{"store":"store","action":"erase","at":1.5,"subject":"s"}\n'
            b'{"store":"store","action":"suspend","at":2,"subject":"s","sealed":"' + b"A" * 44 + b'"}\n'
        ],
    ),
    "onnx_graph": FuzzTarget(fuzz_onnx_graph, _make_onnx_seeds()),
}
