"""Bringing a database to the current schema."""

import importlib
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, insert, inspect, text

from tiny_harness.errors import HarnessError
from tiny_harness.store.tables import metadata

REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007", "0008")
"""Every revision in `migrations`, oldest first. With this list, only an upgrade imports Alembic."""
VERSION_TABLE = "harness_version"


def revision_of(connection: Connection, name: str) -> str | None:
    """None for an empty database. Raises for a store that a newer version wrote. Only reads."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision not in REVISIONS:
        raise HarnessError(
            f"The store {name} has format {revision}, from a newer tiny-harness; this one reads up to "
            f"{REVISIONS[-1]}. Nothing was changed. Upgrade tiny-harness, or restore an older backup."
        )
    return revision


def load_alembic() -> None:
    """Slow, so it is done before the transaction: PostgreSQL ends one that idles."""
    importlib.import_module("alembic.command")


def upgrade(connection: Connection, name: str) -> None:
    revision = revision_of(connection, name)  # Another process may have got the lock first.
    if revision is None:
        _create(connection)
    elif revision != REVISIONS[-1]:
        migrate(connection, "head")


def migrate(connection: Connection, revision: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, revision)


def _create(connection: Connection) -> None:
    """The same tables as the migrations would build, in a fraction of their time."""
    version = Table(VERSION_TABLE, MetaData(), Column("version_num", String(32), primary_key=True))
    metadata.create_all(connection, checkfirst=False)
    version.create(connection)
    connection.execute(insert(version).values(version_num=REVISIONS[-1]))
