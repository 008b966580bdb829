"""The `ivrasv segment` command, which finds word boundaries in recordings."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ivrasv.cli.options import ChannelOption, PackOption, UnitSetOption
from ivrasv.cli.progress import track

app = typer.Typer()


class SegmentationMode(StrEnum):
    """The segmenter's prior knowledge: the text, the number of words, or manual labels."""

    TXT = "txt"
    NWD = "nwd"
    MAN = "man"


@app.command("segment")
def segment_recordings(
    recordings_path: Annotated[
        Path, typer.Argument(metavar="RECORDINGS", help="A CSV file with the columns audio and text.")
    ],
    output_path: Annotated[
        Path,
        typer.Option(
            "--out",
            metavar="FILE",
            help="Write the columns audio, token, start and end to this CSV file. Times are in seconds.",
        ),
    ],
    mode: Annotated[
        SegmentationMode,
        typer.Option(
            "--mode",
            help="Align to the text (txt), use only the number of words (nwd), "
            "or read a .lab file beside the audio (man).",
        ),
    ] = SegmentationMode.TXT,
    labels_directory: Annotated[
        Path | None,
        typer.Option("--labels", metavar="DIR", help="Also write HTK .lab files to this directory."),
    ] = None,
    plots_directory: Annotated[
        Path | None,
        typer.Option(
            "--plots",
            metavar="DIR",
            help="Also write spectrograms with the token boundaries to this directory.",
        ),
    ] = None,
    pack_name: PackOption = "en",
    unit_set: UnitSetOption = "digits",
    acoustic_model: Annotated[
        str | None,
        typer.Option(
            "--acoustic",
            metavar="MODEL",
            help="Use this acoustic model: gaussian, or neural if the pack has one.",
        ),
    ] = None,
    channel: ChannelOption = None,
) -> None:
    """Find the start and end time of each word in a list of recordings."""
    from ivrasv.datasets.segmentation import OutputPaths, segment_list
    from ivrasv.speech.pack import LanguagePack
    from ivrasv.speech.segmenter import Segmenter

    segmenter = Segmenter(LanguagePack.load(pack_name), unit_set, acoustic_model)
    output_paths = OutputPaths(output_path, labels_directory, plots_directory)
    for warning in segment_list(segmenter, recordings_path, mode, output_paths, channel, track):
        typer.echo(warning, err=True)
