"""Renders the report as one self-contained HTML page, without scripts."""

from base64 import b64encode
from collections.abc import Mapping
from importlib.resources import files
from itertools import islice

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from ivrasv.evaluation import plots
from ivrasv.evaluation.metrics import TARGET_PRIOR, DetCurve
from ivrasv.evaluation.summary import ReportSummary, split_report_groups
from ivrasv.evaluation.trials import Trials
from ivrasv.voice.confusion_matrix import UnitRanking

MAX_SPEAKER_ROWS = 80
_METRIC_LABELS = {
    "eer": "Equal error rate",
    "frr_at_far_1": "False rejects at 1% false accepts",
    "frr_at_far_0.1": "False rejects at 0.1% false accepts",
    "min_dcf": f"minDCF (prior {TARGET_PRIOR:g})",
    "cllr": "Cllr (bits)",
    "min_cllr": "Cllr at best calibration",
}
# These metrics are formatted as numbers, and the others as percentages.
_COST_METRICS = ("min_dcf", "cllr", "min_cllr")


def render_report(source_name: str, summary: ReportSummary, trials: Trials) -> str:
    # Speaker names and trial kinds come from the input files, so every value is escaped.
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    speakers_by_eer = sorted(summary["speakers"].items(), key=lambda item: -item[1]["figures"].get("eer", -1))
    merits = summary["enrolment"]["merits"] if summary["enrolment"] else {}
    return template.render(
        source_name=source_name,
        summary=summary,
        speakers_by_eer=speakers_by_eer,
        curves_url=_to_data_url(_plot_curves(trials)),
        matrix_url=_to_data_url(_plot_matrix(merits)) if merits else None,
        max_speaker_rows=MAX_SPEAKER_ROWS,
        get_metric_label=get_metric_label,
        format_interval=format_interval,
    )


def get_metric_label(name: str) -> str:
    return _METRIC_LABELS.get(name) or f"Accepted: {name.removeprefix('accepted_')}"


def format_interval(metric_name: str, interval: Mapping[str, float] | None) -> str:
    """Format a confidence interval of the JSON report as "value (low to high)"."""
    if interval is None:
        return ""
    number_format = ".3f" if metric_name in _COST_METRICS else ".2%"
    value, low, high = (format(interval[key], number_format) for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _plot_curves(trials: Trials) -> Figure:
    figure, (det_axes, score_axes) = plots.create_subplots(column_count=2)
    groups = split_report_groups(trials)
    plots.draw_det(
        det_axes, {name.capitalize(): DetCurve.from_trials(group) for name, group in groups.items()}
    )
    plots.draw_scores(score_axes, trials)
    return figure


def _plot_matrix(merits_by_speaker: Mapping[str, Mapping[str, float]]) -> Figure:
    rankings = {
        speaker: UnitRanking.from_merits(merits)
        for speaker, merits in islice(merits_by_speaker.items(), MAX_SPEAKER_ROWS)
    }
    units = sorted({unit for ranking in rankings.values() for unit in ranking.units})
    figure, (axes,) = plots.create_subplots(size=(9.2, 1.6 + 0.2 * len(units)))
    plots.draw_matrix(axes, rankings, units)
    return figure


def _to_data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + b64encode(plots.render_svg(figure).encode()).decode()
