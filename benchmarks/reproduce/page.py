"""Renders docs/papers.md from the template in this directory, and writes its plots."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from string import Template

import numpy as np

from benchmarks.markdown import format_table
from benchmarks.reproduce.charts import plot_det_curves, plot_merit_matrix, plot_segmentation_eers
from benchmarks.reproduce.metrics import SystemResults, compute_merit_correlation
from benchmarks.reproduce.ranking import (
    BASELINE_ARM,
    BEST,
    ENROLMENT,
    FIXED,
    ORACLE,
    PAPER_ARM,
    POPULATION,
    PRODUCT_ARM,
    SAMPLED,
    UNIFORM,
    RankingKey,
    RankingResults,
)
from benchmarks.reproduce.segmentation import (
    MODE_COMBINATIONS,
    OPTION_PASSWORD_LENGTH,
    PASSWORD_LENGTHS,
    RECIPE_OPTIONS,
    REPETITION_COUNTS,
    SegmentationKey,
    SegmentationResults,
)
from benchmarks.reproduce.setup import CONDITIONS
from ivrasv.common.files import write_text
from ivrasv.evaluation.bootstrap import ConfidenceInterval
from ivrasv.evaluation.plots import render_svg
from ivrasv.evaluation.trials import IMPOSTOR, OTHER_SEX, TARGET, Trial
from ivrasv.speech.features import FRAME_RATE
from ivrasv.voice.confusion_matrix import UnitRanking

type SegmentationSystems = Mapping[SegmentationKey, SystemResults]
type RankingSystems = Mapping[RankingKey, SystemResults]

REDUCTION = "Relative reduction"
BASELINE_MODES = "txt/txt"
ARM_LABELS = {
    BASELINE_ARM: "No matrix: uniform passwords",
    (UNIFORM, ENROLMENT, True): "Weights only",
    (BEST, ENROLMENT, False): "Best units",
    PAPER_ARM: "**Best units, weighted**",
    (SAMPLED, ENROLMENT, False): "Sampled",
    PRODUCT_ARM: "**Sampled, weighted**",
    (FIXED, ENROLMENT, False): "Control: fixed random units per speaker",
    (BEST, POPULATION, True): "Control: one ranking for all speakers",
    (BEST, ORACLE, True): "Oracle: best units",
    (SAMPLED, ORACLE, True): "Oracle: sampled",
}
# The claimed speakers' sexes and the kind of impostor. Then, from the confusion-matrix paper's Table 3,
# the EERs without and with the matrix, and the relative reduction.
PUBLISHED_RESULTS = {
    "Men": ("m", IMPOSTOR, "1.25 → 1.01", "19"),
    "Women": ("f", IMPOSTOR, "0.259 → 0.12", "54"),
    "Across sexes": ("fm", OTHER_SEX, "0.88 → 0.62", "30"),
}


def write_page(
    docs_directory: Path,
    segmentation: SegmentationResults,
    english: RankingResults,
    arabic: Mapping[tuple[str, int], RankingResults],
) -> None:
    mode_systems = _summarise_trials(segmentation.trials)
    word_systems = _summarise_trials(arabic["words", 3].trials)
    digit_systems = _summarise_trials(arabic["digits", 5].trials)
    word_rankings = arabic["words", 3].rankings
    figures = {
        "figure-2": plot_segmentation_eers(mode_systems),
        "det": plot_det_curves(word_systems),
        "matrix": plot_merit_matrix(word_rankings),
    }
    for name, figure in figures.items():
        write_text(docs_directory / "papers" / f"{name}.svg", render_svg(figure))

    max_correlation = max(
        compute_merit_correlation(*pair) for pair in combinations(word_rankings.values(), 2)
    )
    page = Template(Path(__file__).with_name("papers.md").read_text("utf-8")).substitute(
        member_count=len(english.rankings),
        mode_trials=_format_trial_counts(
            mode_systems[BASELINE_MODES, PASSWORD_LENGTHS[0], REPETITION_COUNTS[-1]]
        ),
        modes=_format_mode_table(mode_systems),
        nwd_accuracy=f"{np.mean(segmentation.nwd_correct):.1%}",
        boundary_error_ms=f"{np.median(segmentation.boundary_errors_frames) * 1000 / FRAME_RATE:.0f}",
        options=_format_option_table(mode_systems),
        word_trials=_format_trial_counts(word_systems[CONDITIONS[0], *BASELINE_ARM]),
        three_words=_format_arm_table(word_systems),
        four_words=_format_arm_table(_summarise_trials(arabic["words", 4].trials)),
        arabic_digits=_format_arm_table(digit_systems),
        english_digits=_format_arm_table(_summarise_trials(english.trials)),
        by_sex=_format_sex_table(english),
        similar_impostors=_format_similar_impostor_table(
            {
                "26 words": (word_systems, word_rankings),
                "10 digits": (digit_systems, arabic["digits", 5].rankings),
            }
        ),
        max_correlation=f"{max_correlation:.2f}",
    )
    write_text(docs_directory / "papers.md", page)


def _summarise_trials[KeyT](trials_by_key: Mapping[KeyT, Sequence[Trial]]) -> dict[KeyT, SystemResults]:
    return {key: SystemResults.from_trials(trials) for key, trials in trials_by_key.items()}


def _format_mode_table(systems: SegmentationSystems) -> str:
    """Format the EERs by mode. The last columns average all plotted points, which narrows the interval."""
    points = [key[1:] for key in systems if key[0] == BASELINE_MODES]
    averages = {
        name: SystemResults.average_results([systems[name, *point] for point in points])
        for name in MODE_COMBINATIONS
    }
    rows = []
    for name, average in averages.items():
        eers = [
            systems[name, length, REPETITION_COUNTS[-1]].compute_mean_eer() for length in PASSWORD_LENGTHS
        ]
        eers.append(average.compute_mean_eer())
        rows.append([name, *map(_format_percent, eers), _format_reduction(average, averages[BASELINE_MODES])])
    length_columns = [f"{length} digits" for length in PASSWORD_LENGTHS]
    return format_table(["Modes", *length_columns, "All points", f"{REDUCTION} from {BASELINE_MODES}"], rows)


def _format_option_table(systems: SegmentationSystems) -> str:
    options = {name: systems[name, OPTION_PASSWORD_LENGTH, REPETITION_COUNTS[-1]] for name in RECIPE_OPTIONS}
    baseline = next(iter(options.values()))
    rows = [[name, *_format_eer_cells(system, baseline)] for name, system in options.items()]
    return format_table(["Option", "EER", REDUCTION, "Pooled EER"], rows)


def _format_arm_table(systems: RankingSystems) -> str:
    rows = []
    for arm, label in ARM_LABELS.items():
        if (CONDITIONS[0], *arm) in systems:
            row = [label]
            for condition in CONDITIONS:
                row += _format_eer_cells(systems[condition, *arm], systems[condition, *BASELINE_ARM])
            rows.append(row)
    return format_table(["", *_format_condition_columns("{}: EER", REDUCTION, "Pooled EER")], rows)


def _format_sex_table(results: RankingResults) -> str:
    rows = []
    for label, (sexes, impostor_kind, *published_cells) in PUBLISHED_RESULTS.items():
        row = [label, *published_cells]
        for condition in CONDITIONS:
            baseline = _select_trials(results.trials[condition, *BASELINE_ARM], sexes, impostor_kind)
            system = _select_trials(results.trials[condition, *PAPER_ARM], sexes, impostor_kind)
            eers = " → ".join(_format_percent(summary.compute_mean_eer()) for summary in (baseline, system))
            row += [eers, _format_reduction(system, baseline)]
        rows.append(row)
    return format_table(["", "Published", REDUCTION, *_format_condition_columns("{}", REDUCTION)], rows)


def _select_trials(trials: Sequence[Trial], sexes: str, impostor_kind: str) -> SystemResults:
    return SystemResults.from_trials(
        [trial for trial in trials if trial.sex in sexes and trial.kind in (TARGET, impostor_kind)]
    )


def _format_similar_impostor_table(
    experiments: Mapping[str, tuple[RankingSystems, Mapping[str, UnitRanking]]],
) -> str:
    rows = []
    for label, (systems, rankings) in experiments.items():
        for arm in BASELINE_ARM, PRODUCT_ARM, PAPER_ARM:
            row = [label, ARM_LABELS[arm].strip("*")]
            for condition in CONDITIONS:
                system = systems[condition, *arm]
                row.append(
                    _format_interval(system.compute_similar_impostor_margin(rankings), scale=1, decimals=2)
                )
                row.append(_format_percent(system.compute_similar_impostor_eer(rankings)))
            rows.append(row)
    return format_table(["Units", "", *_format_condition_columns("{}: margin", "EER against them")], rows)


def _format_condition_columns(*templates: str) -> list[str]:
    return [template.format(condition.capitalize()) for condition in CONDITIONS for template in templates]


def _format_eer_cells(system: SystemResults, baseline: SystemResults) -> list[str]:
    return [
        _format_percent(system.compute_mean_eer()),
        _format_reduction(system, baseline),
        _format_percent(system.compute_pooled_eer()),
    ]


def _format_reduction(system: SystemResults, baseline: SystemResults) -> str:
    if system is baseline:
        return ""
    reduction = system.compute_eer_reduction(baseline)
    return "no baseline errors" if reduction is None else _format_interval(reduction, scale=100, decimals=0)


def _format_interval(interval: ConfidenceInterval, scale: float, decimals: int) -> str:
    value, low, high = (f"{scale * number:z.{decimals}f}".replace("-", "−") for number in interval)
    return f"{value} ({low} to {high})"


def _format_percent(rate: float) -> str:
    return f"{100 * rate:.2f}"


def _format_trial_counts(system: SystemResults) -> str:
    target_count = np.count_nonzero(system.trials.kinds == TARGET)
    return f"{target_count:,} target and {len(system.trials.kinds) - target_count:,} non-target trials"
