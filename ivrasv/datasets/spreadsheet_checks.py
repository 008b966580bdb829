"""Detects from the audio that a spreadsheet dropped a leading zero from every text of a list.

The texts then have equal lengths, so `recordings.check_leading_zeros` can't detect it.
"""

from collections.abc import Sequence

from ivrasv.datasets.recordings import DROPPED_ZERO_HINT, Recording, has_leading_zero
from ivrasv.errors import InputError
from ivrasv.speech.segmenter import Segmenter
from ivrasv.speech.vocabulary import MAX_QUOTED_CHARACTERS

_SAMPLE_SIZE = 5


def detect_dropped_leading_zeros(
    recordings: Sequence[Recording], segmenter: Segmenter, channel: int | None
) -> None:
    """Raise `InputError` if most of a sample of `recordings` have a spoken zero before their text.

    A majority is required, because a single recording may begin with an accidental "oh".
    """
    numeric = [recording for recording in recordings if recording.row["text"].isdecimal()]
    if "0" not in segmenter.units or has_leading_zero([recording.row for recording in numeric]):
        return
    sample = numeric[:: max(len(numeric) // _SAMPLE_SIZE, 1)][:_SAMPLE_SIZE]
    affected = [recording for recording in sample if _starts_with_extra_zero(recording, segmenter, channel)]
    if 2 * len(affected) > len(sample):
        row = affected[0].row
        raise row.make_error(
            f'"{row["audio"]}" has a spoken zero before "{row["text"][:MAX_QUOTED_CHARACTERS]}", '
            f"{DROPPED_ZERO_HINT}"
        )


def _starts_with_extra_zero(recording: Recording, segmenter: Segmenter, channel: int | None) -> bool:
    try:
        samples = recording.read(channel)
        score_with_zero = segmenter.segment_audio(samples, ("0", *recording.text)).text_score
        if score_with_zero < 0:
            return False
        return score_with_zero > segmenter.segment_audio(samples, recording.text).text_score
    except InputError:
        return False  # The code that processes the row reports the error.
