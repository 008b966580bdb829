"""Plots an answer's tokens over its spectrogram."""

from pathlib import Path

import numpy as np

from ivrasv.common.files import prepare_output
from ivrasv.speech.answer import Answer
from ivrasv.speech.audio import RATE
from ivrasv.speech.features import FFT_SIZE, frame_to_seconds

_DYNAMIC_RANGE_DB = 65
_HOP_SAMPLES = 40
_INCHES_PER_SECOND = 2.5
_MIN_WIDTH_INCHES = 6
_MAX_WIDTH_INCHES = 40
_HEIGHT_INCHES = 3.2
_LABEL_POSITION_HZ = RATE / 2 + 60  # just above the plot area


def draw_tokens(path: Path, answer: Answer, title: str) -> None:
    """Write the plot to the image file `path`. It requires matplotlib, which is an optional dependency."""
    from matplotlib.figure import Figure

    samples = np.pad(answer.samples, FFT_SIZE // 2)
    frames = np.lib.stride_tricks.sliding_window_view(samples, FFT_SIZE)[::_HOP_SAMPLES] * np.hanning(
        FFT_SIZE
    )
    spectrogram_db = 20 * np.log10(np.abs(np.fft.rfft(frames)).T + 1e-6)
    seconds = len(answer.samples) / RATE
    width_inches = min(max(_INCHES_PER_SECOND * seconds, _MIN_WIDTH_INCHES), _MAX_WIDTH_INCHES)
    figure = Figure((width_inches, _HEIGHT_INCHES), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        spectrogram_db,
        "Greys",
        vmin=spectrogram_db.max() - _DYNAMIC_RANGE_DB,
        origin="lower",
        aspect="auto",
        extent=(0, seconds, 0, RATE / 2),
    )
    for index, token in enumerate(answer.tokens):
        start, end = frame_to_seconds(token.start), frame_to_seconds(token.end)
        colour = f"C{index % 2}"
        axes.axvspan(start, end, color=colour, alpha=0.2)
        centre = (start + end) / 2
        axes.text(
            centre, _LABEL_POSITION_HZ, token.unit, color=colour, ha="center", size=13, parse_math=False
        )
    axes.set(xlabel="seconds", ylabel="Hz")
    axes.set_title(title, pad=22, loc="left", size=10, parse_math=False)
    with prepare_output(path):
        figure.savefig(path, dpi=110)
