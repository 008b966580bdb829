"""Copying of all rows between two databases, each of which may be SQLite or PostgreSQL."""

from sqlalchemy import Connection, Table, func, select

from ivrasv.store.schema import metadata

# The batches are small because an enrolment's row has several hundred kilobytes.
_BATCH_SIZE = 200


def copy_tables(source: Connection, target: Connection) -> None:
    """Replace the rows of `target` with those of `source`. Both must have the current schema."""
    for table in reversed(metadata.sorted_tables):
        target.execute(table.delete())
    for table in metadata.sorted_tables:
        # The rows are sorted because SQLite must only append to the `keys` table (see `schema`).
        query = select(table).order_by(*table.primary_key).execution_options(yield_per=_BATCH_SIZE)
        with source.execute(query) as rows:
            for batch in rows.mappings().partitions():
                target.execute(table.insert(), [dict(row) for row in batch])
        if target.dialect.name == "postgresql":
            _advance_sequence(target, table)


def _advance_sequence(connection: Connection, table: Table) -> None:
    """Advance the table's serial sequence, if it has one, past the copied rows."""
    serial_column = table.autoincrement_column
    if serial_column is None:
        return
    sequence = func.pg_get_serial_sequence(table.name, serial_column.name)
    # A sequence must not decrease: a rollback would restore the old rows, but not the sequence's value.
    next_value = func.greatest(func.max(serial_column) + 1, func.nextval(sequence))
    connection.execute(select(func.setval(sequence, next_value, False)))
