"""The `ivrasv evaluate` command, which measures error rates and can recalibrate a recipe."""

from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from ivrasv.cli.options import ChannelOption, FalseAcceptRateOption, PackOption, UnitSetOption
from ivrasv.cli.progress import track
from ivrasv.common.limits import DEFAULT_FALSE_ACCEPT_RATE

app = typer.Typer()


@app.command("evaluate")
def evaluate_recipe(
    source_path: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE",
            help="A CSV file: a corpus (audio, speaker, text) or a scores file (claimed, score, kind).",
        ),
    ],
    report_path: Annotated[
        Path,
        typer.Option(
            "--out", metavar="FILE", help="Write the HTML report to this file, and a JSON report beside it."
        ),
    ] = Path("report.html"),
    trials_path: Annotated[
        Path | None,
        typer.Option(
            "--trials",
            metavar="FILE",
            help="Read each trial's `kind` from this CSV file, which produced the scores.",
        ),
    ] = None,
    enrolment_path: Annotated[
        Path | None,
        typer.Option(
            "--enrol",
            metavar="FILE",
            help="Read the enrolment list from this CSV file, "
            "to report results by sex, enrolment failures and the confusion matrix.",
        ),
    ] = None,
    calibration_path: Annotated[
        Path | None,
        typer.Option(
            "--recalibrate",
            metavar="FILE",
            help="Fit the recipe's calibration to these trials, and write it to this JSON file.",
        ),
    ] = None,
    recipe_name: Annotated[
        str,
        typer.Option(
            "--recipe",
            metavar="RECIPE",
            help="Name the recipe to run, or the one that produced the scores: "
            "a bundled name or a TOML file.",
        ),
    ] = "default",
    false_accept_rate: FalseAcceptRateOption = DEFAULT_FALSE_ACCEPT_RATE,
    pack_name: PackOption = "en",
    unit_set: UnitSetOption = "digits",
    channel: ChannelOption = None,
) -> None:
    """Measure error rates on a corpus or a scores file, and write a report."""
    from ivrasv.evaluation.html_report import format_interval, get_metric_label
    from ivrasv.evaluation.recalibration import recalibrate
    from ivrasv.evaluation.report import InputPaths, check_output_paths, load_trials, write_report
    from ivrasv.voice.recipe import Recipe
    from ivrasv.voice.verifier import Verifier

    # A scores file needs no verifier unless it is recalibrated or has an enrolment list.
    @cache
    def load_verifier() -> Verifier:
        return Verifier.load(recipe_name, pack_name, unit_set, false_accept_rate, allow_uncalibrated=True)

    input_paths = InputPaths(source_path, trials_path, enrolment_path)
    calibration_paths = (calibration_path, Recipe.load(recipe_name).decision.recalibration)
    check_output_paths(input_paths, report_path, [path for path in calibration_paths if path])
    trials, enrolment_results = load_trials(input_paths, load_verifier, channel, track)
    report = write_report(report_path, source_path.resolve().name, trials, enrolment_results)
    overall = report["groups"]["all"]
    typer.echo("Trials: " + ", ".join(f"{count:,} {kind}" for kind, count in overall["trials"].items()))
    for metric_name, interval in overall["figures"].items():
        typer.echo(f"{get_metric_label(metric_name):<37}{format_interval(metric_name, interval)}")
    typer.echo(f"Wrote {report_path} and {report_path.with_suffix('.json')}.")
    if calibration_path:
        recalibrate(load_verifier(), trials, calibration_path)
        typer.echo(
            f"Wrote {calibration_path}. Name it as `recalibration` under [decision] in a recipe beside it."
        )
