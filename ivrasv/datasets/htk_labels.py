"""HTK label files, in which each line has a start time, an end time and a word. Times are in units of 100 ns.

2500000 6100000 4
6100000 6800000 sil
"""

from collections.abc import Sequence
from pathlib import Path

from ivrasv.common.files import iter_lines, write_text
from ivrasv.errors import InputError
from ivrasv.speech.answer import Token
from ivrasv.speech.features import frame_to_seconds, seconds_to_frame
from ivrasv.speech.vocabulary import Vocabulary

TICKS_PER_SECOND = 10_000_000
SILENCE_LABELS = frozenset({"sil", "sp", "pau", "noise", "<s>", "</s>", "<sil>", "!enter", "!exit"})
_MAX_TIME_DIGITS = 15


def read_labels(path: Path, vocabulary: Vocabulary) -> tuple[Token, ...]:
    """Return the tokens in a label file. Silence labels and extra fields, such as scores, are ignored."""
    tokens: list[Token] = []
    for line_number, line in enumerate(iter_lines(path), 1):
        fields = line.split()
        is_silence = len(fields) > 2 and fields[2].casefold() in SILENCE_LABELS
        if not fields or fields == ["."] or is_silence:
            continue
        try:
            token = _parse_label(fields, vocabulary)
            if tokens and token.start < tokens[-1].end:
                raise InputError("the word starts before the previous word ends.")
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
        tokens.append(token)
    return tuple(tokens)


def _parse_label(fields: Sequence[str], vocabulary: Vocabulary) -> Token:
    times = fields[:2]
    if len(fields) < 3 or not all(time.isdecimal() and len(time) <= _MAX_TIME_DIGITS for time in times):
        raise InputError("needs a start, an end and a word, with times in whole units of 100 ns.")
    start, end = (seconds_to_frame(int(time) / TICKS_PER_SECOND) for time in times)
    if end <= start:
        raise InputError("the word lasts less than a frame. Times are in units of 100 ns.")
    units = vocabulary.parse(fields[2])
    if len(units) > 1:
        raise InputError(f'"{fields[2]}" is several units. Put each unit on a separate line.')
    return Token(units[0], start, end)


def write_labels(path: Path, tokens: Sequence[Token]) -> None:
    lines = (
        f"{_frame_to_ticks(token.start)} {_frame_to_ticks(token.end)} {token.unit}\n" for token in tokens
    )
    write_text(path, "".join(lines))


def _frame_to_ticks(frame: int) -> int:
    return round(frame_to_seconds(frame) * TICKS_PER_SECOND)
