"""Renders docs/accuracy.md from the template in this directory, and plots its DET curves."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from string import Template

from benchmarks.accuracy.calls import CallTrials
from benchmarks.accuracy.sets import (
    ABLATIONS,
    ALONE,
    DEFAULT,
    LARGE,
    NORMALISED_PEER,
    PAPER,
    PEER,
    SHIFTED,
    WHOLE_CALL,
)
from benchmarks.markdown import format_table
from ivrasv.common.files import write_text
from ivrasv.evaluation.bootstrap import compute_confidence_intervals
from ivrasv.evaluation.metrics import DetCurve, compute_metrics
from ivrasv.evaluation.plots import create_subplots, draw_det, render_svg
from ivrasv.evaluation.trials import IMPOSTOR, TARGET, Trials
from ivrasv.outcome import Result

type TrialsBySystem = Mapping[str, Trials]
type TrialsByPopulation = Mapping[str, Mapping[str, CallTrials]]
type CellFormatter = Callable[[TrialsBySystem], str]

RATE_METRICS = {"FAR": f"accepted_{IMPOSTOR}", "targets accepted": f"accepted_{TARGET}"}
WHOLE_CALL_TABLES = ("trial_counts", "decisions", "by_sex", "shift")
WRONG_TEXT_KINDS = ("one-digit-off", "other-digits", "extra-digits")
CALL_TABLE_HEADER = (
    "Population",
    "Channel",
    "Target and non-target calls",
    "FAR, one password",
    "FAR, whole call",
    "Targets accepted, one password",
    "Targets accepted, whole call",
)

_get_confidence_intervals = cache(compute_confidence_intervals)


def write_page(
    docs_directory: Path,
    sets: Mapping[str, TrialsBySystem],
    calls: TrialsByPopulation,
    new_phone: TrialsBySystem,
) -> None:
    single_answer_sets = {name: systems for name, systems in sets.items() if name != WHOLE_CALL}
    scored_systems = next(iter(sets.values()))
    compared_systems = [
        name for name in (DEFAULT, LARGE, PEER, NORMALISED_PEER, PAPER) if name in scored_systems
    ]
    calibrated_systems = [name for name in (DEFAULT, ALONE, LARGE) if name in scored_systems]

    figure, subplots = create_subplots(3, 2)
    for axes, (set_name, systems) in zip(subplots, single_answer_sets.items(), strict=True):
        curves = {
            name.strip("`"): DetCurve.from_trials(systems[name]) for name in compared_systems if name != PAPER
        }
        draw_det(axes, curves, set_name)
    write_text(docs_directory / "accuracy" / "det.svg", render_svg(figure))

    row_formatters: dict[str, dict[str, CellFormatter]] = {
        "trial_counts": {
            "Enrolled speakers": lambda systems: str(len(set(systems[DEFAULT].claimed))),
            "Target and non-target trials": lambda systems: _format_trial_counts(systems[DEFAULT]),
        },
        "eers": {name: _make_interval_formatter(name, "eer") for name in compared_systems},
        "decisions": {
            f"{name}: {label}": _make_interval_formatter(name, metric)
            for name in calibrated_systems
            for label, metric in RATE_METRICS.items()
        },
        "shift": {"Target decisions changed": _format_changed_decisions},
        "costs": {
            "Cllr": _make_metric_formatter(DEFAULT, "cllr", scale=1),
            "Minimum Cllr": _make_metric_formatter(DEFAULT, "min_cllr", scale=1),
        },
        "wrong_text": {
            f"`{kind}`": _make_metric_formatter(DEFAULT, f"accepted_{kind}") for kind in WRONG_TEXT_KINDS
        },
        "by_sex": {
            f"{group}: {label}": _make_metric_formatter(DEFAULT, metric, sex=sex)
            for sex, group in (("f", "Women"), ("m", "Men"))
            for label, metric in {"EER": "eer", **RATE_METRICS}.items()
        },
        "ablations": {name: _make_metric_formatter(name, "eer") for name in (*ABLATIONS, ALONE)},
    }
    tables = {
        name: _format_set_table(rows, sets if name in WHOLE_CALL_TABLES else single_answer_sets)
        for name, rows in row_formatters.items()
    }
    tables["new_phone"] = format_table(
        ["", "Target and non-target calls", "Targets accepted", "Impostors accepted"],
        (
            [
                label,
                _format_trial_counts(trials),
                *(_format_accept_rate(trials, kind) for kind in (TARGET, IMPOSTOR)),
            ]
            for label, trials in new_phone.items()
        ),
    )
    template = Template(Path(__file__).with_name("accuracy.md").read_text("utf-8"))
    write_text(docs_directory / "accuracy.md", template.substitute(tables, calls=_format_call_table(calls)))


def _format_set_table(rows: Mapping[str, CellFormatter], sets: Mapping[str, TrialsBySystem]) -> str:
    header = ["", *(f"`{name}`" for name in sets)]
    return format_table(
        header, ([label, *map(formatter, sets.values())] for label, formatter in rows.items())
    )


def _format_accept_rate(trials: Trials, kind: str) -> str:
    return f"{100 * (trials.decisions[trials.kinds == kind] == Result.ACCEPT).mean():.2f}"


def _format_changed_decisions(systems: TrialsBySystem) -> str:
    decisions = systems[DEFAULT].decisions[systems[DEFAULT].kinds == TARGET]
    is_changed = (decisions == Result.ACCEPT) != (systems[SHIFTED].decisions == Result.ACCEPT)
    return f"{100 * is_changed.mean():.1f}"


def _make_interval_formatter(system: str, metric: str) -> CellFormatter:
    decimals = 1 if metric == f"accepted_{TARGET}" else 2
    return lambda systems: _get_confidence_intervals(systems[system])[metric].format_percent(decimals)


def _make_metric_formatter(system: str, metric: str, scale: float = 100, sex: str = "") -> CellFormatter:
    def format_cell(systems: TrialsBySystem) -> str:
        trials = systems[system]
        metrics = compute_metrics(trials.select(trials.sexes == sex) if sex else trials)
        return f"{scale * metrics[metric]:.2f}" if metric in metrics else "no trials"

    return format_cell


def _format_call_table(calls: TrialsByPopulation) -> str:
    rows = []
    for population, conditions in calls.items():
        for condition, call_trials in conditions.items():
            rates = (
                f"{100 * compute_metrics(trials)[f'accepted_{kind}']:.{decimals}f}"
                for kind, decimals in ((IMPOSTOR, 2), (TARGET, 1))
                for trials in call_trials
            )
            rows.append([f"`{population}`", condition, _format_trial_counts(call_trials.whole_call), *rates])
    return format_table(CALL_TABLE_HEADER, rows)


def _format_trial_counts(trials: Trials) -> str:
    return f"{sum(trials.kinds == TARGET):,} and {sum(trials.kinds == IMPOSTOR):,}"
