"""Passes speech through the codecs of mobile and VoIP networks."""

import io
import subprocess

import numpy as np
import soundfile
from numpy.typing import NDArray

from ivrasv.errors import InputError
from ivrasv.speech.audio import RATE

type Pcm = NDArray[np.int16]

# AMR-NB has eight modes, from 4.75 to 12.2 kbit/s.
_AMR_MODE_COUNT = 8
# libsndfile's compression levels for about 12 and 6 kbit/s.
_OPUS_COMPRESSION_RANGE = (0.975, 1.0)
_CHUNK_SECONDS = 8
_MIN_CHUNK_SECONDS = 0.25


def check_amr_support() -> None:
    """Raise `InputError` unless SoX is installed and can encode and decode AMR-NB."""
    transcode_amr(np.zeros(RATE, np.int16), RATE, np.random.default_rng(0))


def transcode_randomly(pcm: Pcm, sample_rate: int, rng: np.random.Generator) -> Pcm:
    """Pass each chunk of `pcm` through a random codec."""
    codec_probabilities = {transcode_amr: 0.55, transcode_gsm: 0.3, transcode_opus: 0.15}
    codecs = list(codec_probabilities)
    transcoded = pcm.copy()
    for start in range(0, len(pcm), _CHUNK_SECONDS * sample_rate):
        chunk = transcoded[start : start + _CHUNK_SECONDS * sample_rate]
        if len(chunk) > _MIN_CHUNK_SECONDS * sample_rate:
            transcode = codecs[rng.choice(len(codecs), p=list(codec_probabilities.values()))]
            chunk[:] = transcode(chunk, sample_rate, rng)
    return transcoded


def transcode_amr(pcm: Pcm, sample_rate: int, rng: np.random.Generator) -> Pcm:
    """Encode and decode AMR-NB in a random mode with SoX, which needs its `amr-nb` format module."""
    raw = ["-t", "s16", "-r", str(sample_rate), "-c", "1", "-"]
    mode = str(rng.integers(_AMR_MODE_COUNT))
    encoded = _run_sox([*raw, "-t", "amr-nb", "-C", mode, "-"], pcm.tobytes())
    return np.resize(np.frombuffer(_run_sox(["-t", "amr-nb", "-", *raw], encoded), np.int16), len(pcm))


def transcode_opus(pcm: Pcm, sample_rate: int, rng: np.random.Generator) -> Pcm:
    """Encode and decode Opus at a random low bit rate."""
    encoded = io.BytesIO()
    compression_level = rng.uniform(*_OPUS_COMPRESSION_RANGE)
    soundfile.write(encoded, pcm, sample_rate, "OPUS", format="OGG", compression_level=compression_level)
    return _decode(encoded, len(pcm))


def transcode_gsm(pcm: Pcm, sample_rate: int, rng: np.random.Generator) -> Pcm:
    """Encode and decode GSM 06.10."""
    encoded = io.BytesIO()
    soundfile.write(encoded, pcm, sample_rate, "GSM610", format="WAV")
    return _decode(encoded, len(pcm))


def _decode(encoded: io.BytesIO, sample_count: int) -> Pcm:
    encoded.seek(0)
    return np.resize(soundfile.read(encoded, dtype="int16")[0], sample_count)


def _run_sox(arguments: list[str], content: bytes) -> bytes:
    try:
        return subprocess.run(["sox", *arguments], input=content, capture_output=True, check=True).stdout
    except FileNotFoundError:
        cause = "`sox` is not on PATH"
    except subprocess.CalledProcessError as error:
        cause = (
            f"`sox` exited with status {error.returncode}: {error.stderr.decode(errors='replace').strip()}"
        )
    raise InputError(
        f"Training needs SoX with the AMR-NB codec, but {cause}. "
        "On Debian or Ubuntu, install the packages sox and libsox-fmt-base."
    )
