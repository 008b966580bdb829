"""Decodes audio files to 8 kHz mono, and converts between float samples and 16-bit PCM."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from ivrasv.errors import InputError

# Mono audio at RATE, with shape (samples,) and values from -1 to 1.
type Samples = NDArray[np.float32]

RATE = 8000
PCM_FULL_SCALE = 32768
MAX_AUDIO_SECONDS = 600
MAX_AUDIO_BYTES = 256 << 20
MAX_CHANNELS = 8
SUPPORTED_RATES = range(RATE, 192_001)

# The libsndfile subtype and the rate of Asterisk's headerless formats, which only the extension identifies.
_RAW_FORMATS = {
    **dict.fromkeys((".ulaw", ".ul", ".mu", ".ulw"), ("ULAW", RATE)),
    **dict.fromkeys((".alaw", ".al", ".alw"), ("ALAW", RATE)),
    **dict.fromkeys((".sln", ".slin"), ("PCM_16", RATE)),
    **{f".sln{khz}": ("PCM_16", 1000 * khz) for khz in (12, 16, 24, 32, 48, 96, 192)},
    ".sln44": ("PCM_16", 44100),
    ".gsm": ("GSM610", RATE),
}
_MAGIC_NUMBERS = (b"RIFF", b"fLaC", b"OggS", b".snd", b"FORM", b"NIST_1A")
# Every GSM frame starts with the same four bits (RFC 3551, section 4.5.8.1).
_GSM_FRAME_BYTES = 33
_GSM_SIGNATURE = 0xD
_OGG_PAGE_HEADER_BYTES = 27
_READ_BLOCK_FRAMES = 1 << 16

# A program that writes a WAV file to a pipe can't seek back to the header, and declares at least this length.
_UNKNOWN_LENGTH = 0x7FFF0000
# Some writers miscount the header or a padding byte in a chunk's size.
_CHUNK_SIZE_TOLERANCE_BYTES = 52
_MIN_DECODED_FRACTION = 0.95
# Undeclared data is ignored up to 1/50 of the file, or up to 512 bytes in a small file.
_TRAILING_DATA_DIVISOR = 50
_TRAILING_DATA_TOLERANCE_BYTES = 512
# Floating-point samples may exceed full scale, but a higher peak indicates unscaled integers.
_MAX_PEAK = 16

# Relative to the loudest channel, a channel is silent below this energy and a copy above this correlation.
_SILENT_ENERGY_RATIO = 1e-4
_COPY_SQUARED_CORRELATION = 0.9

_TRUNCATED_MESSAGE = "is truncated or damaged. Copy it again."


class AudioTooLongError(InputError):
    """The audio is valid, but exceeds the duration limit."""


def read_audio(
    path: Path | str, channel: int | None = None, max_seconds: float = MAX_AUDIO_SECONDS
) -> Samples:
    """Return the audio in a file. `channel` counts from 1, and is required only if the channels differ."""
    path = Path(path)
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            # The size of a pipe or a device is 0.
            content = file.read(size or MAX_AUDIO_BYTES + 1) if size <= MAX_AUDIO_BYTES else b""
    except OSError as error:
        raise _make_read_error(path, error) from None
    if max(size, len(content)) > MAX_AUDIO_BYTES:
        raise InputError(f'"{path}" is over {MAX_AUDIO_BYTES >> 20} MB. Cut it into single answers.')
    return decode_audio(content, str(path), channel, max_seconds)


def require_audio_file(path: Path) -> None:
    """Raise the error of `read_audio` if `path` does not exist."""
    try:
        path.stat()
    except OSError as error:
        raise _make_read_error(path, error) from None


def decode_audio(
    content: bytes, name: str, channel: int | None = None, max_seconds: float = MAX_AUDIO_SECONDS
) -> Samples:
    """Like `read_audio`, for a file's `content`. The extension of `name` identifies a headerless format."""
    try:
        channels = _decode_channels(content, Path(name).suffix.lower(), max_seconds)
        return np.clip(_select_channel(channels, channel), -1, 1)
    except InputError as error:
        raise type(error)(f'"{name}" {error}', parameter=error.parameter) from None


def resample(samples: Samples, rate: float) -> Samples:
    """Convert `samples` from `rate` to RATE, and clip them to full scale."""
    resampled = samples if rate == RATE else soxr.resample(samples, rate, RATE)
    return np.asarray(np.clip(resampled, -1, 1), np.float32)


def encode_pcm16(samples: Samples) -> NDArray[np.int16]:
    """Return `samples` rounded and clipped to little-endian 16-bit integers."""
    pcm: NDArray[np.float32] = np.clip(np.rint(samples * PCM_FULL_SCALE), -PCM_FULL_SCALE, PCM_FULL_SCALE - 1)
    return pcm.astype("<i2")


def decode_pcm16(data: bytes) -> Samples:
    """Return the samples in little-endian 16-bit PCM. A trailing odd byte is ignored."""
    return np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32) / np.float32(PCM_FULL_SCALE)


def _make_read_error(path: Path, error: OSError) -> InputError:
    return InputError(f'"{path}" can\'t be read: {error.strerror}.')


def _decode_channels(content: bytes, suffix: str, max_seconds: float) -> NDArray[np.float32]:
    """Return the audio at RATE, with shape (samples, channels)."""
    if not content:
        raise InputError("is empty.")
    stream = io.BytesIO(content)
    with _open_sound_file(stream, content, suffix) as file:
        if file.samplerate not in SUPPORTED_RATES:
            raise InputError(
                f"is sampled at {file.samplerate} Hz. Use {SUPPORTED_RATES[0]} to {SUPPORTED_RATES[-1]} Hz."
            )
        if file.channels > MAX_CHANNELS:
            raise InputError(
                f"has {file.channels} channels, and the limit is {MAX_CHANNELS}. Keep only the caller's."
            )
        _check_declared_length(file, max_seconds)
        channels, frame_count = _read_resampled(file)
        if _is_truncated(file, content, frame_count):
            raise InputError(_TRUNCATED_MESSAGE)
        if _has_trailing_data(file.format, content, stream.tell()):
            remedy = "Convert it to WAV" if file.format == "MP3" else "Copy it with `sox --ignore-length`"
            raise InputError(f"contains more audio than its header states. {remedy}.")
    if not channels.size:
        raise InputError("contains no samples.")
    return channels


def _read_resampled(file: soundfile.SoundFile) -> tuple[NDArray[np.float32], int]:
    """Return the audio at RATE and the number of frames decoded at the file's rate.

    The file is resampled in blocks, so that memory use is proportional to the length at RATE.
    """
    resampler = soxr.ResampleStream(file.samplerate, RATE, file.channels) if file.samplerate != RATE else None
    # Each read ends with a seek, which discards an MP3 decoder's bit reservoir. MP3 is therefore read whole.
    block_frames = file.frames if file.format == "MP3" else _READ_BLOCK_FRAMES
    blocks = []
    frame_count = 0
    is_last_block = False
    while not is_last_block:
        requested_frames = min(block_frames, file.frames - frame_count)
        try:
            block = file.read(requested_frames, "float32", always_2d=True)
        except soundfile.LibsndfileError:
            raise InputError(_TRUNCATED_MESSAGE) from None
        _check_sample_range(block)
        frame_count += len(block)
        is_last_block = frame_count == file.frames or len(block) < requested_frames
        blocks.append(resampler.resample_chunk(block, is_last_block) if resampler else block)
    return np.concatenate(blocks), frame_count


def _check_sample_range(block: NDArray[np.float32]) -> None:
    peak = np.maximum(block.max(initial=0), -block.min(initial=0))
    if not np.isfinite(peak):
        raise InputError("is damaged: some samples are NaN or infinite.")
    if peak > _MAX_PEAK:
        raise InputError(
            f"has floating-point samples as high as {peak:.0f}. Scale them to the range -1 to 1."
        )


def _open_sound_file(stream: io.BytesIO, content: bytes, suffix: str) -> soundfile.SoundFile:
    # This is checked first, because libsndfile may fail to open a truncated Ogg stream.
    if content.startswith(b"OggS") and _is_last_ogg_page_incomplete(content):
        raise InputError(_TRUNCATED_MESSAGE)
    try:
        return soundfile.SoundFile(stream, **_get_raw_format_options(content, suffix))
    except soundfile.LibsndfileError:
        raise InputError(
            "is not audio in a known format. Convert it to WAV or FLAC or, if it has no header, "
            "name it .ulaw, .alaw, .sln or .gsm."
        ) from None


def _get_raw_format_options(content: bytes, suffix: str) -> dict[str, Any]:
    """Return the `SoundFile` arguments for a headerless file, or none if the file has a header."""
    if suffix not in _RAW_FORMATS or content.startswith(_MAGIC_NUMBERS):
        return {}
    subtype, rate = _RAW_FORMATS[suffix]
    if subtype == "GSM610" and any(byte >> 4 != _GSM_SIGNATURE for byte in content[::_GSM_FRAME_BYTES]):
        raise InputError("is not GSM 06.10. Give it the extension of its real format.")
    endian = "LITTLE" if subtype == "PCM_16" else "FILE"
    return {"format": "RAW", "subtype": subtype, "samplerate": rate, "channels": 1, "endian": endian}


def _check_declared_length(file: soundfile.SoundFile, max_seconds: float) -> None:
    """Reject an oversized file before decoding it, because a small FLAC file can expand to gigabytes."""
    if file.frames >= _UNKNOWN_LENGTH:
        raise InputError("states no length. Convert it to WAV.")
    if file.frames > max_seconds * file.samplerate:
        raise AudioTooLongError(f"is over {max_seconds:g} s long. Cut it into single answers.")
    max_sample_count = max_seconds * 2 * SUPPORTED_RATES[-1]  # stereo at the highest rate
    if file.frames * file.channels > max_sample_count:
        raise AudioTooLongError(f"is too long for {file.channels} channels. Keep only the caller's.")


def _is_last_ogg_page_incomplete(content: bytes) -> bool:
    page = content[content.rfind(b"OggS\0") :]  # RFC 3533, section 6
    if len(page) < _OGG_PAGE_HEADER_BYTES:
        return True
    segment_count = page[_OGG_PAGE_HEADER_BYTES - 1]
    table_end = _OGG_PAGE_HEADER_BYTES + segment_count
    return len(page) < table_end + sum(page[_OGG_PAGE_HEADER_BYTES:table_end])


def _is_truncated(file: soundfile.SoundFile, content: bytes, frame_count: int) -> bool:
    """Return whether the file is shorter than its header declares.

    libsndfile decodes a truncated file without an error, and at most reports the sizes in its log.
    """
    if file.format == "NIST":
        declared_count = re.search(rb"sample_count -i (\d{1,12})", content[:1024])
        return declared_count is not None and frame_count < int(declared_count[1])
    lacks_frames = bool(frame_count < _MIN_DECODED_FRACTION * file.frames)
    if file.format == "MP3":
        # The declared length is only an estimate, unless a Xing or Info frame follows any ID3 tag.
        id3_tag = re.search(r"ID3v2.* header length :\s*(\d+)", file.extra_info)
        first_frames = content[int(id3_tag[1]) if id3_tag else 0 :][:4096]
        return lacks_frames and re.search(b"Xing|Info", first_frames) is not None
    chunk_sizes = re.findall(r"(?:RIF[FX]|riff|FORM|Data Size) *: (\d+) \(should be (\d+)\)", file.extra_info)
    return lacks_frames or any(
        int(actual) + _CHUNK_SIZE_TOLERANCE_BYTES < int(declared) < _UNKNOWN_LENGTH
        for declared, actual in chunk_sizes
    )


def _has_trailing_data(file_format: str, content: bytes, end_offset: int) -> bool:
    """Return whether data other than tags and padding follows the decoded audio.

    libsndfile stops at the declared length, which is too short in an unfinalised WAV file and is only an
    estimate in a variable-bit-rate MP3 file.
    """
    if file_format == "WAV" and content.startswith(b"RIFF"):
        end_offset = max(end_offset, 8 + int.from_bytes(content[4:8], "little"))
    elif file_format != "MP3":
        return False
    trailing = re.split(rb"ID3[\2-\4]\0|APETAGEX|LYRICSBEGIN|LIST....INFO", content[end_offset:], maxsplit=1)[
        0
    ]
    tolerance_bytes = max(len(content) // _TRAILING_DATA_DIVISOR, _TRAILING_DATA_TOLERANCE_BYTES)
    return len(trailing.strip(b"\0")) > tolerance_bytes


def _select_channel(channels: NDArray[np.float32], channel: int | None) -> Samples:
    channel_count = channels.shape[1]
    if channel_count == 1:
        return channels[:, 0]
    if channel is not None:
        if not 1 <= channel <= channel_count:
            raise InputError(f"has no channel {channel}. Choose from 1 to {channel_count}.")
        return channels[:, channel - 1]
    # If one microphone is saved as stereo, the second channel is silent or a copy.
    centred = channels - channels.mean(axis=0, dtype=np.float64)
    gram_matrix = centred.T @ centred
    energies = gram_matrix.diagonal()
    loudest = int(energies.argmax())
    is_silent = energies <= _SILENT_ENERGY_RATIO * energies[loudest]
    is_copy = gram_matrix[loudest] ** 2 >= _COPY_SQUARED_CORRELATION * energies * energies[loudest]
    if not (is_silent | is_copy).all():
        raise InputError(
            f"has {channel_count} channels that differ. Select the caller's channel.", parameter="channel"
        )
    return channels[:, loudest]
