"""The `ivrasv calls` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ivrasv.cli.context import get_actor, open_admin_services, open_service
from ivrasv.cli.options import ConfigFileOption, DataDirectoryOption, JsonOption
from ivrasv.cli.output import print_fields, print_record, print_table, write_private_file
from ivrasv.common.escaping import escape_control_characters
from ivrasv.errors import InputError
from ivrasv.outcome import Reason, Result

app = typer.Typer()
calls_app = typer.Typer(help="Inspect and label call records, and mark fraud.", no_args_is_help=True)
app.add_typer(calls_app, name="calls")

CallIdArgument = Annotated[str, typer.Argument(metavar="CALL_ID", help="The call's id.")]

_TABLE_COLUMNS = ("call_id", "started_at", "account", "result", "reason", "score", "label")


class LabelChoice(StrEnum):
    """The labels that `calls label` can set. Only `calls fraud` sets the label "fraud"."""

    GENUINE = "genuine"
    IMPOSTOR = "impostor"


@calls_app.command("list")
def list_calls(
    account_id: Annotated[
        str | None, typer.Option("--account", metavar="ID", help="List only calls that claimed this account.")
    ] = None,
    result: Annotated[
        Result | None,
        typer.Option("--result", metavar="RESULT", help="List only calls with this result, such as reject."),
    ] = None,
    reason: Annotated[
        Reason | None,
        typer.Option(
            "--reason", metavar="REASON", help="List only calls with this reason, such as wrong-voice."
        ),
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", metavar="N", min=1, max=1_000_000, help="List at most this many calls.")
    ] = 50,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """List calls, newest first."""
    from ivrasv.store.calls import CallFilter

    with open_admin_services(config_path, data_directory) as admin:
        calls = admin.calls.list_calls(CallFilter(account_id, result, reason), limit)
    print_table(calls, _TABLE_COLUMNS, as_json)


@calls_app.command("show")
def show_call(
    call_id: CallIdArgument,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain a call's outcome, and show its answers, scores and model versions."""
    from ivrasv.services.explanations import explain_call

    with open_admin_services(config_path, data_directory) as admin:
        call = admin.calls.get_call(call_id)
    if as_json:
        print_record(call, as_json)
        return
    print(escape_control_characters(explain_call(call)), end="\n\n")
    answers = [answer.model_dump(exclude={"tokens", "at"}) for answer in call.answers]
    timings = call.timings.model_dump(exclude={"prompts"}, exclude_none=True)
    print_fields(dict(call) | {"answers": answers, "timings": timings})


@calls_app.command("label")
def label_call(
    call_id: CallIdArgument,
    label: Annotated[
        LabelChoice, typer.Argument(metavar="LABEL", help="The ground truth: genuine or impostor.")
    ],
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record whether a caller was genuine or an impostor."""
    from ivrasv.store.calls import Label

    with open_admin_services(config_path, data_directory) as admin:
        print_record(admin.calls.label_call(call_id, Label(label.value), actor=get_actor()), as_json)


@calls_app.command("fraud")
def mark_fraud(
    call_id: CallIdArgument,
    list_voice: Annotated[
        bool | None,
        typer.Option(
            "--list-voice/--no-list-voice",
            help="Add the caller's voice to the watchlist. The default is to add it unless it was accepted.",
        ),
    ] = None,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Suspend the account, and withdraw the enrolment or adaptations that the call affected."""
    with open_admin_services(config_path, data_directory) as admin:
        print_record(admin.fraud.mark_fraud(call_id, list_voice=list_voice, actor=get_actor()), as_json)


@calls_app.command("undo-fraud")
def unmark_fraud(
    call_id: CallIdArgument,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Undo a fraud mark: its label, suspension, watchlist entry and withdrawals."""
    with open_admin_services(config_path, data_directory) as admin:
        print_record(admin.fraud.unmark_fraud(call_id, actor=get_actor()), as_json)


@calls_app.command("learn")
def learn_call(
    call_id: CallIdArgument,
    account_id: Annotated[
        str | None, typer.Option("--account", metavar="ID", help="Refuse unless this is the call's account.")
    ] = None,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Learn a new phone: add the answers of a caller whom you identified in another way to the model."""
    with open_service(config_path, data_directory, create=False) as service:
        status = service.phone_learning.learn_call(call_id, actor=get_actor(), account_id=account_id)
    print_record(status, as_json)


@calls_app.command("unlearn")
def unlearn_call(
    call_id: CallIdArgument,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Restore the model that the account had before the call was learned."""
    with open_service(config_path, data_directory, create=False) as service:
        print_record(service.phone_learning.unlearn_call(call_id, actor=get_actor()), as_json)


@calls_app.command("scores")
def export_scores(
    output_path: Annotated[Path, typer.Option("--out", metavar="SCORES.csv", help="Write this CSV file.")],
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
) -> None:
    """Write the labelled calls as a scores file for `ivrasv evaluate`."""
    from ivrasv.common.csv_io import format_csv
    from ivrasv.services.admin.calls import SCORE_COLUMNS

    with open_admin_services(config_path, data_directory) as admin:
        rows = list(admin.calls.export_labelled_scores(actor=get_actor()))
    if not rows:
        raise InputError("No call with a voice score has a label. Label calls with `ivrasv calls label`.")
    write_private_file(output_path, format_csv([SCORE_COLUMNS, *rows]), overwrite=True)
    print(f"Wrote {len(rows)} labelled calls to {output_path}.")
