"""The Alembic environment. It runs inside the transaction of `Database.migrate_schema`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
