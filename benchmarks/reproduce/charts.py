"""The plots of docs/papers.md."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from benchmarks.reproduce.metrics import SystemResults
from benchmarks.reproduce.ranking import BASELINE_ARM, PAPER_ARM, PRODUCT_ARM, RankingKey
from benchmarks.reproduce.segmentation import (
    MODE_COMBINATIONS,
    PASSWORD_LENGTHS,
    REPETITION_COUNTS,
    REPETITION_SWEEP_LENGTHS,
    SegmentationKey,
)
from benchmarks.reproduce.setup import CONDITIONS
from ivrasv.evaluation.metrics import DetCurve
from ivrasv.evaluation.plots import COLOURS, create_subplots, draw_det, draw_matrix
from ivrasv.voice.confusion_matrix import UnitRanking

_MARKERS = "osD^vx"


def plot_segmentation_eers(systems: Mapping[SegmentationKey, SystemResults]) -> Figure:
    """Plot the segmentation paper's Figure 2."""
    figure, subplots = create_subplots(3, size=(3.4, 3.8))
    max_repetitions = REPETITION_COUNTS[-1]
    _draw_modes(subplots[0], systems, {length: (length, max_repetitions) for length in PASSWORD_LENGTHS})
    subplots[0].set(
        xlabel="Digits in the password", ylabel="EER (%)", title=f"a) {max_repetitions} repetitions"
    )
    for axes, letter, length in zip(subplots[1:], "bc", REPETITION_SWEEP_LENGTHS, strict=True):
        _draw_modes(axes, systems, {count: (length, count) for count in REPETITION_COUNTS})
        axes.set(xlabel="Repetitions of each digit", title=f"{letter}) {length} digits")
        axes.sharey(subplots[0])
    subplots[0].autoscale()
    figure.legend(
        *subplots[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(MODE_COMBINATIONS)
    )
    return figure


def _draw_modes(
    axes: Axes, systems: Mapping[SegmentationKey, SystemResults], points: Mapping[int, tuple[int, int]]
) -> None:
    """Draw one curve per mode combination. `points` maps x to (password length, repetition count)."""
    for name, colour, marker in zip(MODE_COMBINATIONS, COLOURS, _MARKERS, strict=False):
        eers = [100 * systems[name, *point].compute_mean_eer() for point in points.values()]
        axes.plot(list(points), eers, color=colour, marker=marker, ms=4, lw=1.2, label=name)
    axes.set(yscale="log", xticks=list(points))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(FormatStrFormatter("%g"))
    axes.grid(color="0.92", which="both")


def plot_det_curves(systems: Mapping[RankingKey, SystemResults]) -> Figure:
    arms = {"No matrix": BASELINE_ARM, "Sampled": PRODUCT_ARM, "Best units": PAPER_ARM}
    figure, subplots = create_subplots(len(CONDITIONS))
    for axes, condition in zip(subplots, CONDITIONS, strict=True):
        curves = {label: DetCurve.from_trials(systems[condition, *arm].trials) for label, arm in arms.items()}
        draw_det(axes, curves, condition)
    return figure


def plot_merit_matrix(rankings: Mapping[str, UnitRanking]) -> Figure:
    figure, (axes,) = create_subplots(size=(7, 5.4))
    draw_matrix(axes, dict(sorted(rankings.items())), sorted(next(iter(rankings.values())).units))
    return figure
