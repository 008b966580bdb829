"""The `ivrasv save-key` and `ivrasv rotate-key` commands."""

import getpass
import sys
from pathlib import Path
from typing import Annotated

import typer

from ivrasv.cli.context import get_actor, open_admin_services
from ivrasv.cli.options import ConfigFileOption, DataDirectoryOption

app = typer.Typer()


@app.command("save-key")
def save_master_key(
    key_path: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="A new file to write, an existing copy to verify, or - to verify standard input.",
        ),
    ],
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
) -> None:
    """Copy the master key, or verify a copy. No backup can be read without the key."""
    from ivrasv.store.key_backup import MAX_KEY_FILE_BYTES, save_key_backup, verify_key_backup

    with open_admin_services(config_path, data_directory) as admin:
        if str(key_path) != "-":
            save_key_backup(admin.store, key_path, get_actor())
        elif sys.stdin.isatty():
            key_text = getpass.getpass("Your copy: ").encode()
            verify_key_backup(admin.store, key_text, "The pasted text", get_actor())
        else:
            key_text = sys.stdin.buffer.read(MAX_KEY_FILE_BYTES)
            verify_key_backup(admin.store, key_text, "Standard input", get_actor())
    print("The copy matches the master key. Keep it off this host, and separate from the backups.")


@app.command("rotate-key")
def rotate_master_key(
    config_path: ConfigFileOption = None, data_directory: DataDirectoryOption = None
) -> None:
    """Replace the master key, which must have a saved copy. Then restart any daemon under systemd."""
    with open_admin_services(config_path, data_directory) as admin:
        admin.system.rotate_master_key(actor=get_actor())
    print("The master key is replaced. Run `ivrasv save-key`. Earlier backups still need the old key.")
