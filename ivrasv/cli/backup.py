"""The `ivrasv backup` and `ivrasv restore` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ivrasv.cli.context import get_actor, is_location_explicit, open_admin_services
from ivrasv.cli.options import ConfigFileOption, DataDirectoryOption, JsonOption
from ivrasv.cli.output import print_message
from ivrasv.errors import InputError

if TYPE_CHECKING:
    from ivrasv.store.restore import RestoreSummary

app = typer.Typer()


@app.command("backup")
def back_up_store(
    backup_path: Annotated[
        Path, typer.Argument(metavar="FILE", help="The file to create. It must not exist.")
    ],
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the store, without its master key, to one file. The daemon can keep running."""
    from ivrasv.store.backup import create_backup
    from ivrasv.store.key_backup import KEY_BACKUP_REMEDY, has_key_backup

    with open_admin_services(config_path, data_directory) as admin:
        summary = create_backup(admin.store, backup_path, get_actor())
        message = (
            f"{backup_path} holds {summary.accounts:,} accounts and {summary.calls:,} calls, "
            f"and opens with master key {summary.key}."
        )
        print_message(message, as_json, file=str(backup_path), **asdict(summary))
        if not has_key_backup(admin.store):
            raise InputError(
                f"That key has no known copy, and the backup can't be read without it. {KEY_BACKUP_REMEDY}"
            )


@app.command("restore")
def restore_store(
    backup_path: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `ivrasv backup` wrote.")],
    key_path: Annotated[
        Path | None,
        typer.Option(
            "--key",
            metavar="FILE",
            help="Read the backup's master key from this file, not from the store's key file.",
        ),
    ] = None,
    journal_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--erasures",
            metavar="FILE",
            help="Replay this copy of the journal, besides the host's own. The option may be repeated.",
        ),
    ] = None,
    no_journal: Annotated[
        bool,
        typer.Option(
            "--no-erasures",
            help="Restore without a journal. Erasures and revocations since the backup are undone.",
        ),
    ] = False,
    accept_stale: Annotated[
        bool, typer.Option("--accept-stale", help="Replay a journal that may lack the latest actions.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite a store that contains data or is damaged.")
    ] = False,
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Restore a backup into a SQLite or PostgreSQL store, and replay later erasures and revocations."""
    from ivrasv.common.logging_config import configure_cli_logging
    from ivrasv.daemon.settings import load_settings
    from ivrasv.store.restore import restore_backup

    if journal_paths and no_journal:
        raise InputError("Give --erasures or --no-erasures, not both.")
    settings = load_settings(config_path, data=data_directory)
    configure_cli_logging()
    if not (is_location_explicit(settings) or settings.data.exists()):
        raise InputError(f"{settings.data} does not exist. Specify where to restore.", parameter="data")
    summary = restore_backup(
        backup_path,
        settings.data,
        settings.store,
        actor=get_actor(),
        key_path=key_path,
        # None selects the host's own journal.
        journal_paths=[] if no_journal else journal_paths or None,
        may_replace=replace,
        accept_stale=accept_stale,
    )
    location = "PostgreSQL" if settings.store.url else str(settings.data.absolute())
    print_message(_format_summary(summary, location), as_json, **asdict(summary))


def _format_summary(summary: RestoreSummary, location: str) -> str:
    from ivrasv.store.journal_sources import format_time
    from ivrasv.store.retention import MIGRATION_BACKUP_RETENTION_DAYS

    lines = [f"Restored {summary.accounts:,} accounts and {summary.calls:,} calls to {location}."]
    if summary.journal_complete_at:
        lines.append(
            f"Replayed {summary.reapplied:,} later actions from the journal, which is complete up to "
            f"{format_time(summary.journal_complete_at)}."
        )
    else:
        lines.append(
            "No journal entry was replayed, so any erasure or revocation since the backup is undone."
        )
    if counts := summary.rolled_back:
        lines.append(
            f"Rolled back {counts.accounts:,} accounts, {counts.enrolments:,} enrolments and "
            f"{counts.calls:,} calls."
        )
    if summary.replaced_store:
        lines.append(
            f"The replaced store is kept as {summary.replaced_store} for {MIGRATION_BACKUP_RETENTION_DAYS} "
            "days, or until the next erasure or key rotation."
        )
    return "\n".join(lines)
