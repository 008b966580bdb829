"""Replacement of the master key."""

from ivrasv.errors import ConfigError
from ivrasv.store import audit, key_backup
from ivrasv.store.errors import ConflictError
from ivrasv.store.store import Store


def rotate_master_key(store: Store, actor: str) -> None:
    """Replace the master key, unless it has no saved copy. This is safe during calls, and to interrupt."""
    try:
        with store.write_transaction(exclusive=True) as tx:
            if not key_backup.is_key_saved(tx):
                raise ConflictError(
                    "The master key has no known copy, and replacing it would make every existing backup "
                    f"unreadable. {key_backup.KEY_BACKUP_REMEDY}"
                )
            tx.keys.begin_rotation(tx.connection)
            audit.record_action(tx, actor, "rotate-key")
        with store.write_transaction() as tx:
            tx.keys.finish_rotation(tx.connection)
    except OSError as error:
        raise ConfigError(f"{store.key_path} can't be replaced: {error.strerror}.") from None
    store.database.purge_deleted_data()
