import os

import pytest

from tests.support.postgres import new_database
from tiny_harness import Settings
from tiny_harness.store.store import open_store


@pytest.fixture
def on_sqlite(tmp_path):
    return Settings(state_dir=tmp_path, agent={"id": "desk"}, store={"sqlite_path": tmp_path / "store.db"})


@pytest.fixture
def on_postgres(monkeypatch):
    monkeypatch.setenv("STORE_URL", new_database())
    return Settings(agent={"id": "desk"}, store={"url_env": "STORE_URL"})


@pytest.fixture(params=["sqlite", "postgres"])
def settings(request):
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
async def store(settings):
    async with open_store(settings) as store:
        yield store


@pytest.fixture
def elsewhere(on_postgres, monkeypatch):
    """The same database by another URL, and so through a pool of its own, like another process."""
    monkeypatch.setenv("SAME_STORE_URL", os.environ["STORE_URL"] + "?sslmode=disable")
    return on_postgres.replace({"store": {"url_env": "SAME_STORE_URL"}})


@pytest.fixture
async def twin(request, settings, store):
    """The same database through other connections. It shares no memory with `store`, like another process."""
    async with open_store(
        request.getfixturevalue("elsewhere") if settings.store.url_env else settings
    ) as twin:
        yield twin
