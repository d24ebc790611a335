"""The operator's queries and deletions, on both databases."""

import asyncio
import time

import pytest
from sqlalchemy import event, select

from tests.support.operations import OLGA
from tests.support.stores import submit, take_reply
from tiny_harness.store.database import open_database
from tiny_harness.store.search import Search, Wanted
from tiny_harness.store.store import open_store
from tiny_harness.store.tables import metadata
from tiny_harness.task import progress
from tiny_harness.task.requests import Request
from tiny_harness.task.retries import CannotRetry, successor
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import ToolCall


async def ids(store, **wanted):
    return [place.task_id for place in await store.search.places(Wanted(**wanted), 10)]


async def calling(store, **who):
    return await take_reply(store, await submit(store, **who), calls=[ToolCall("pay")])


async def test_a_trouble_outlasts_its_step_and_an_unknown_one_ends_with_its_settlement(store):
    task, _ = await calling(store), await calling(store, by="bob")
    await store.change(task.id, lambda task: progress.finish_call(task, 0, "unknown", ""))
    await take_reply(store, task, calls=[ToolCall("ask")])
    question = Request("question", "desk", "Which?", "q")
    await store.change(task.id, lambda task: progress.ask(task, 1, question), all_calls=False)

    assert await ids(store, outcome="unknown", waiting="question", user="alice", since=60) == [task.id]
    assert await ids(store, outcome="unknown", user="bob") == await ids(store, waiting="approval") == []
    await store.change(task.id, Task.cancel, all_calls=False)
    assert await ids(store, outcome="unknown", state=State.CANCELED) == [task.id]
    await store.change(task.id, lambda task: task.calls[0].settle("", "check", happened=True))
    assert await ids(store, outcome="unknown") == await ids(store, waiting="question") == []


async def test_of_two_retries_at_once_one_makes_a_task(store, twin):
    failed = await store.change((await submit(store)).id, lambda task: task.end(State.FAILED, "Down."))

    async def retry(each):
        task = successor(failed, [], failed.budget, failed.trace, tells_time=False)
        return await each.retry(failed.id, task, OLGA.entry("retried"))

    outcomes = await asyncio.gather(retry(store), retry(twin), return_exceptions=True)
    assert {type(each) for each in outcomes} == {Task, CannotRetry}
    assert len(await ids(store)) == 2


async def test_a_retry_is_told_of_its_users_other_calls_that_may_be_the_same(store):
    retry, own, bobs = [await calling(store, by=name) for name in ("alice", "alice", "bob")]
    for task in (own, bobs):
        await store.change(task.id, lambda task: task.call(0).start("f" * 64, "key", repeatable=False))

    assert [task_id for task_id, _ in await store.tries.others(retry, 0, "f" * 64)] == [own.id]
    await store.change(own.id, Task.cancel)
    assert await store.tries.others(retry, time.time(), "f" * 64) == []
    assert await store.tries.earlier(retry) == {}


async def test_no_row_names_a_user_who_is_erased(store, settings):
    kept, *theirs = [await calling(store, by=name) for name in ("bob", "zelda", "zelda")]
    approval = Request("approval", "desk", "Pay?", "a", (), "pay", {"to": "zelda"})
    for task in theirs:
        await store.change(task.id, lambda task: progress.ask(task, 0, approval))
        await store.change(task.id, Task.cancel)
    await store.deletion.purge(theirs[0].id, OLGA.entry("purged"))
    await store.deletion.erase(theirs[1].id, "zelda", OLGA.entry("erased"))
    assert await store.audit.forget("zelda") == 3
    await store.deletion.leave_no_trace()

    async with open_database(settings) as database:
        rows = await database.read(lambda db: [db.execute(select(t)).all() for t in metadata.sorted_tables])
    assert "zelda" not in repr(rows)
    assert await ids(store) == [kept.id]
    assert sum((await store.queries.counts()).values()) == 1


@pytest.mark.parametrize("user", [None, "alice"])
@pytest.mark.parametrize("flags", [{}, {"outcome": "failed"}, {"outcome": "error", "waiting": "time"}])
async def test_a_list_reads_one_range_of_an_index_and_sorts_nothing(on_sqlite, user, flags):
    async with open_store(on_sqlite), open_database(on_sqlite) as database:
        queries = []
        event.listen(database.engine, "before_cursor_execute", lambda *given: queries.append(given[2:4]))
        await Search(database, "desk").places(Wanted(user, State.FAILED, since=60, **flags), 50)
        [(sql, values)] = queries
        plan = await database.read(lambda db: db.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", values).all())

    steps = [row[-1] for row in plan]
    assert "state=? AND status_at>?" in steps[0]
    assert ("user_id=?" in steps[0]) == bool(user)
    assert not [step for step in steps if step.startswith("SCAN") or "TEMP B-TREE" in step]
