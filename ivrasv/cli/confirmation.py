"""Confirmation of the commands that destroy data which cannot be recreated."""

import sys
from typing import Annotated

import typer

from ivrasv.common.escaping import escape_control_characters
from ivrasv.errors import InputError

YesOption = Annotated[
    bool, typer.Option("--yes", help="Skip the confirmation prompt. It is required without a terminal.")
]


def confirm_irreversible(action: str, is_confirmed: bool) -> None:
    """Return only if the operator confirms `action`, an imperative clause, by `--yes` or on a terminal."""
    if is_confirmed:
        return
    question = f"{escape_control_characters(action)}?"
    # `sys.stdin` is None if the process started with that descriptor closed.
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(
            f"{question} Standard input is not a terminal, so nothing was changed.", parameter="yes"
        )
    typer.confirm(question, abort=True, err=True)
