"""Bringing a database to the current schema."""

import importlib
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from tiny_harness.errors import HarnessError

REVISIONS = ("0001", "0002", "0003", "0004", "0005", "0006", "0007")
"""Every revision in `migrations`, oldest first. With this list, most starts need not import Alembic."""
VERSION_TABLE = "harness_version"


def is_current(connection: Connection, name: str) -> bool:
    """Raises for a store that a newer version wrote. Only reads."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return False
    revision = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision not in REVISIONS:
        raise HarnessError(
            f"The store {name} has format {revision}, from a newer tiny-harness; this one reads up to "
            f"{REVISIONS[-1]}. Nothing was changed. Upgrade tiny-harness, or restore an older backup."
        )
    return revision == REVISIONS[-1]


def load_alembic() -> None:
    """Slow, so it is done before the transaction: PostgreSQL ends one that idles."""
    importlib.import_module("alembic.command")


def upgrade(connection: Connection, name: str) -> None:
    from alembic import command
    from alembic.config import Config

    if is_current(connection, name):  # Another process got the lock first.
        return
    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")
