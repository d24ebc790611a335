import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import MetaData, create_engine, insert, make_url, select

from tests.support.postgres import new_database
from tiny_harness import Settings
from tiny_harness.store import schema


@pytest.fixture(params=["sqlite", "postgres"])
def settings_for(request, tmp_path, monkeypatch):
    """Settings whose store is a copy of a recorded one, still in its format. `edit` may change the copy."""

    def settings_for(recording, edit=None):
        path = Path(shutil.copy(recording / "store.sqlite3", tmp_path))
        if edit:
            with closing(sqlite3.connect(path)) as copy, copy:
                edit(copy)
        store = {"sqlite_path": path}
        if request.param == "postgres":
            monkeypatch.setenv("STORE_URL", _on_postgres(path))
            store = {"url_env": "STORE_URL"}
        # A heartbeat would delete the finished task, which is past its retention.
        return Settings(state_dir=tmp_path, store=store, heartbeat={"interval": "3650d"})

    return settings_for


def _on_postgres(path):
    url, tables = new_database(), MetaData()
    source = create_engine(f"sqlite:///{path}")
    target = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
    with source.connect() as old, target.begin() as new:
        tables.reflect(old)
        version = tables.tables[schema.VERSION_TABLE]
        schema.migrate(new, old.scalar(select(version)))
        for table in set(tables.sorted_tables) - {version}:
            for row in old.execute(select(table)).mappings():
                new.execute(insert(table), dict(row))
    source.dispose()
    target.dispose()
    return url
