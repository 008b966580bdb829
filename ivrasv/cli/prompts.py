"""The `ivrasv prompts` command."""

from pathlib import Path
from typing import Annotated

import typer

from ivrasv.cli.options import ChannelOption
from ivrasv.cli.progress import track
from ivrasv.errors import InputError

app = typer.Typer()


@app.command("prompts")
def write_prompts(
    pack_name: Annotated[
        str, typer.Argument(metavar="PACK", help="A language pack: a bundled name or a directory.")
    ] = "en",
    clips_directory: Annotated[
        Path | None,
        typer.Option(
            "--clips",
            metavar="DIR",
            help="Import the recordings in this directory, each named after its prompt.",
        ),
    ] = None,
    channel: ChannelOption = None,
    voice: Annotated[
        str | None,
        typer.Option(
            "--voice",
            metavar="VOICE",
            help="Synthesize the other clips with this Piper voice: a name or an .onnx file.",
        ),
    ] = None,
    wording_path: Annotated[
        Path | None,
        typer.Option("--wording", metavar="FILE", help="Read the text of each prompt from this TOML file."),
    ] = None,
    fallback_pack_name: Annotated[
        str | None, typer.Option("--borrow", metavar="PACK", help="Copy any missing prompts from this pack.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write the clips to this directory instead of the pack's."),
    ] = None,
) -> None:
    """Synthesize or import the prompt clips that callers hear."""
    from ivrasv.dialog.prompts import PROMPTS_DIRECTORY
    from ivrasv.speech.pack import BUNDLED_PACKS_DIRECTORY, LanguagePack
    from ivrasv.synthesis.prompts import build_prompts

    pack = LanguagePack.load(pack_name)
    if output_directory is None and pack.directory.parent == BUNDLED_PACKS_DIRECTORY:
        raise InputError(
            f'An upgrade would replace clips in the bundled pack "{pack_name}". '
            "Write them to another directory.",
            parameter="out",
        )
    output_directory = output_directory or pack.directory / PROMPTS_DIRECTORY
    clip_count = build_prompts(
        pack,
        output_directory,
        clips_directory=clips_directory,
        channel=channel,
        voice=voice,
        wording_path=wording_path,
        fallback_pack=LanguagePack.load(fallback_pack_name) if fallback_pack_name else None,
        track_progress=track,
    )
    print(f"Wrote {clip_count} clips to {output_directory}")
