from contextlib import closing

import pytest
from sqlalchemy import bindparam, select
from sqlalchemy.exc import IntegrityError

from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import clocks
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import open_database

INSERT_TIMESTAMP = CompiledStatement(clocks.insert())
SELECT_LATER_NAMES = CompiledStatement(
    select(clocks.c.name).where(clocks.c.at > bindparam("after")).order_by(clocks.c.at).limit(2)
)


@pytest.fixture
def database(database_url, tmp_path):
    database = open_database(tmp_path, StoreSettings(url=database_url))
    with closing(database):
        database.migrate_schema()
        yield database


def test_parameters_with_sql_syntax_are_stored_literally(database):
    names = ["'; DROP TABLE clocks; --", "%(at)s ? :at", "third"]
    with database.write_transaction() as connection:
        for timestamp, name in enumerate(names):
            INSERT_TIMESTAMP.execute(connection, name=name, at=timestamp)
    with database.read_transaction() as connection:
        assert SELECT_LATER_NAMES.fetch_column(connection, after=-1) == names[:2]
        assert SELECT_LATER_NAMES.fetch_scalar(connection, after=9) is None


def test_constraint_violation_rolls_back_with_integrity_error(database):
    with pytest.raises(IntegrityError), database.write_transaction() as connection:
        for _ in range(2):
            INSERT_TIMESTAMP.execute(connection, name="duplicate", at=0)
    with database.read_transaction() as connection:
        assert SELECT_LATER_NAMES.fetch_all(connection, after=-1) == []
