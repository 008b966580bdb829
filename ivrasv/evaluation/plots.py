"""Plots of DET curves, score histograms and the confusion matrix."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from ivrasv.evaluation.metrics import DetCurve
from ivrasv.evaluation.trials import IMPOSTOR, TARGET, Trials
from ivrasv.voice.confusion_matrix import UnitRanking

# The Okabe-Ito palette, whose colours are distinguishable with colour vision deficiency.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_DET_TICK_PERCENTS = np.array([0.01, 0.1, 0.5, 2, 5, 10, 20, 40, 60])
_HISTOGRAM_BIN_COUNT = 60
_MAX_TICK_LABEL_LENGTH = 24


def create_subplots(
    column_count: int = 1, row_count: int = 1, size: tuple[float, float] = (4.6, 4.4)
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in row-major order. `size` is one subplot's, in inches."""
    width, height = size
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False).flat)


def render_svg(figure: Figure) -> str:
    """Return deterministic SVG, so that a regenerated plot changes only if its data does."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "ivrasv", "svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def draw_det(axes: Axes, curves: Mapping[str, DetCurve], title: str = "") -> None:
    """Draw DET curves on probit axes, where normally distributed scores give straight lines."""
    ticks = ndtri(_DET_TICK_PERCENTS / 100)
    for index, (name, curve) in enumerate(curves.items()):
        # A rate of 0 has no probit, so it is drawn at the lowest tick.
        rates = np.clip(
            [curve.false_accept_rates, curve.false_reject_rates], _DET_TICK_PERCENTS[0] / 100, 0.999
        )
        axes.plot(
            *ndtri(rates),
            color=COLOURS[index % len(COLOURS)],
            linestyle=_LINE_STYLES[index % len(_LINE_STYLES)],
            label=f"{name}: EER {curve.compute_eer():.2%}",
        )
    limits = ticks[0] - 0.05, ticks[-1]
    axes.plot(limits, limits, color="0.8", linewidth=0.8, zorder=0)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_ticks(ticks, [f"{percent:g}" for percent in _DET_TICK_PERCENTS])
    axes.set(xlim=limits, ylim=limits, xlabel="False accepts (%)", ylabel="False rejects (%)", title=title)
    axes.set_aspect("equal")
    axes.grid(color="0.92")
    axes.legend(loc="upper right", fontsize=9)


def draw_scores(axes: Axes, trials: Trials) -> None:
    """Draw histograms of the target and impostor scores."""
    scored_trials = trials.select(np.isfinite(trials.scores) & np.isin(trials.kinds, (TARGET, IMPOSTOR)))
    bin_edges = np.histogram_bin_edges(scored_trials.scores, _HISTOGRAM_BIN_COUNT)
    for kind, label, colour in (TARGET, "Targets", COLOURS[0]), (IMPOSTOR, "Impostors", COLOURS[1]):
        counts, _ = np.histogram(scored_trials.scores[scored_trials.kinds == kind], bin_edges)
        percents = 100 * counts / max(int(counts.sum()), 1)
        axes.stairs(percents, bin_edges, fill=True, alpha=0.6, color=colour, label=label)
    axes.set(xlabel="Score", ylabel="Trials (%)")
    axes.legend(fontsize=9)


def draw_matrix(axes: Axes, rankings: Mapping[str, UnitRanking], units: Sequence[str]) -> None:
    """Draw a heat map of each speaker's merit on each unit. An unenrolled unit is white."""
    speaker_merits = [ranking.to_merits() for ranking in rankings.values()]
    matrix = np.array([[merits.get(unit, np.nan) for unit in units] for merits in speaker_merits])
    image = axes.imshow(matrix.T, "viridis", aspect="auto", interpolation="none")
    labels = [_truncate_label(speaker) for speaker in rankings]
    axes.set_xticks(range(len(labels)), labels, rotation=90, size=7, parse_math=False)
    axes.set_yticks(range(len(units)), units, size=8, parse_math=False)
    axes.figure.colorbar(image, ax=axes, label="Merit (impostor standard deviations)", pad=0.01)


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_TICK_LABEL_LENGTH else label[: _MAX_TICK_LABEL_LENGTH - 1] + "…"
