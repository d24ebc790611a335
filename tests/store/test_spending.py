import time

import anyio
import pytest

from tests.support.operations import OLGA
from tests.support.stores import submit
from tiny_harness import Usage
from tiny_harness.store.store import open_store


@pytest.fixture
def limited(settings):
    return settings.replace({"budget": {"daily_cost_per_user": 1}})


async def spend(store, by, dollars):
    task = await submit(store, by=by)
    await store.change(task.id, lambda task: setattr(task, "own_usage", Usage(1, cost_usd=dollars)))
    await store.change(task.id, lambda task: task.cancel())
    return task


async def test_two_processes_count_each_cost_once_for_its_user_and_day(limited, monkeypatch):
    async with open_store(limited) as one, open_store(limited) as two:
        async with anyio.create_task_group() as group:
            for store in (one, two, one):
                group.start_soon(spend, store, "alice", 0.1)
        await two.deletion.purge((await spend(two, "bob", 0.25)).id, OLGA.entry("purged"))
        assert [await one.spending.today(user) for user in ("alice", "bob", "eve")] == [0.3, 0.25, 0]

        now = time.time
        for days, kept in [(1, 0.3), (2, 0)]:
            with monkeypatch.context() as later:
                later.setattr(time, "time", lambda days=days: now() + days * 86400)
                assert await one.spending.today("alice") == 0
                await one.spending.prune()
            assert await one.spending.today("alice") == kept
