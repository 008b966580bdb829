"""The operator's backup of the master key.

The store records each verified backup under the key's fingerprint, so a rotated key has no backup.
"""

from pathlib import Path

from ivrasv.errors import InputError
from ivrasv.store import audit, changes, schema, timestamps
from ivrasv.store.keys import copy_master_key, parse_master_key
from ivrasv.store.store import Store, Transaction, translate_errors

KEY_BACKUP_REMEDY = "Run `ivrasv save-key FILE`, and keep that file off this host and apart from the backups."
MAX_KEY_FILE_BYTES = 1024


def has_key_backup(store: Store) -> bool:
    with store.read_transaction() as tx:
        return is_key_saved(tx)


def is_key_saved(tx: Transaction) -> bool:
    return timestamps.get_timestamp(tx, _get_timestamp_name(tx)) is not None


def save_key_backup(store: Store, path: Path, actor: str) -> None:
    """Copy the master key to `path` unless that file exists, and then verify the file."""
    with translate_errors(str(path)):
        for directory in (store.data_directory, store.key_path.parent):
            if path.resolve().is_relative_to(directory.resolve()):
                raise InputError(
                    f"{path} would be lost together with {directory}. Save the key outside that directory."
                )
        if not path.exists():
            # After an interrupted rotation, the key file still has the previous key.
            with store.write_transaction() as tx:
                tx.keys.finish_rotation(tx.connection)
            copy_master_key(store.key_path, path)
        with path.open("rb") as file:
            key_text = file.read(MAX_KEY_FILE_BYTES)
    verify_key_backup(store, key_text, str(path), actor)


def verify_key_backup(store: Store, key_text: bytes, source_name: str, actor: str) -> None:
    """Check that `key_text` is the current master key, and record that a backup of it exists."""
    fingerprint = parse_master_key(key_text, source_name).fingerprint
    with store.write_transaction() as tx:
        expected_fingerprint = tx.keys.get_master_key(tx.connection).fingerprint
        if fingerprint != expected_fingerprint:
            raise InputError(
                f"{source_name} contains another key (fingerprint {fingerprint}, expected "
                f"{expected_fingerprint}). Older backups may need it."
            )
        timestamps.set_to_now(tx, _get_timestamp_name(tx))
        changes.track_row(tx, schema.clocks, name=_get_timestamp_name(tx))
        audit.record_action(tx, actor, "save-key", detail=f"key={fingerprint}")


def _get_timestamp_name(tx: Transaction) -> str:
    return f"saved key {tx.keys.get_master_key(tx.connection).fingerprint}"
