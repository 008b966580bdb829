"""The storage format of recorded utterances: one line of JSON, followed by one 16-bit FLAC stream.

The JSON gives the text and the sample count of each utterance in the stream:

    {"format": 1, "takes": [{"text": ["4", "0", "7"], "samples": 14400}, ...]}
"""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import soundfile

from ivrasv.speech.audio import RATE, Samples, encode_pcm16


@dataclass(frozen=True, slots=True)
class StoredUtterance:
    text: tuple[str, ...]
    samples: Samples = field(repr=False)


def encode_flac(samples: Samples) -> bytes:
    stream = io.BytesIO()
    soundfile.write(stream, encode_pcm16(samples), RATE, format="FLAC", subtype="PCM_16")
    return stream.getvalue()


def encode_utterances(utterances: Sequence[StoredUtterance]) -> bytes:
    entries = [{"text": utterance.text, "samples": len(utterance.samples)} for utterance in utterances]
    header = json.dumps({"format": 1, "takes": entries}).encode()
    return header + b"\n" + encode_flac(np.concatenate([utterance.samples for utterance in utterances]))


def decode_utterances(blob: bytes) -> list[StoredUtterance]:
    header, _, flac = blob.partition(b"\n")
    entries = json.loads(header)["takes"]
    samples, _ = soundfile.read(io.BytesIO(flac), dtype="float32")
    end_offsets = np.cumsum([entry["samples"] for entry in entries])
    segments = np.split(samples, end_offsets[:-1])
    return [
        StoredUtterance(tuple(entry["text"]), segment)
        for entry, segment in zip(entries, segments, strict=True)
    ]
