"""The agents of one process share their connections to PostgreSQL, and nothing else."""

import os
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import psycopg
import pytest
from sqlalchemy import text

from tests.support.postgres import LISTENER, backends, cut, sql
from tests.support.stores import submit, take_reply
from tests.support.waiting import eventually
from tiny_harness.store import watch
from tiny_harness.store.database import open_database
from tiny_harness.store.store import open_store
from tiny_harness.task.states import State


@pytest.fixture
def named(on_postgres):
    return lambda name: on_postgres.replace({"agent": {"id": name}})


@pytest.fixture
async def is_alive(elsewhere):
    """As another process sees it."""
    async with open_database(elsewhere) as other:

        async def is_alive(holder):
            return await other.read(lambda db: other.presence.is_held(db, holder))

        async def tells_the_dead():  # A server that has just started takes nobody for dead.
            return not await is_alive("nobody")

        await eventually(tells_the_dead)
        yield is_alive


@asynccontextmanager
async def jam():
    """Gives an agent far more reads and writes than connections, which wait in the server while it lasts."""

    def wait(connection):
        connection.execute(text("SELECT pg_advisory_xact_lock_shared(7)"))

    async def stick(database, until_taken):
        for _ in range(20):
            group.start_soon(database.read, wait)
            group.start_soon(database.write, None, wait)
        await eventually(lambda: len(backends("wait_event = 'advisory'")) == until_taken)

    async with anyio.create_task_group() as group:
        with psycopg.connect(os.environ["STORE_URL"], autocommit=True) as blocker:
            blocker.execute("SELECT pg_advisory_lock(7)")
            yield stick


def holders(holder):
    key = f"(classid::bigint << 32 | objid::bigint) = hashtextextended('{holder}', 1)"
    return backends(f"pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND {key})")


async def is_gone(is_alive, holder):
    async def check():
        return not await is_alive(holder)

    return await eventually(check)


async def test_five_busy_agents_open_17_connections_keep_9_and_leave_none(named):
    async with AsyncExitStack() as stack:
        five = [await stack.enter_async_context(open_database(named(name))) for name in "abcde"]
        await eventually(lambda: backends(LISTENER))
        async with jam() as stick:
            for database, taken in zip(five, [8, 12, 14, 16, 16], strict=True):
                await stick(database, until_taken=taken)
            assert len(backends("application_name LIKE 'tiny-harness%'")) == 17
        await eventually(lambda: len(backends()) == 9)
    await eventually(lambda: not backends())


async def test_three_stuck_agents_leave_connections_for_a_fourth(named):
    async with AsyncExitStack() as stack:
        three = [await stack.enter_async_context(open_database(named(name))) for name in "abc"]
        async with jam() as stick:
            for database, taken in zip(three, [8, 12, 14], strict=True):
                await stick(database, until_taken=taken)
            async with open_store(named("desk")) as fourth:
                task = await take_reply(fourth, await submit(fourth))
                assert (await fourth.get(task.id)).state is State.COMPLETED


async def test_an_agent_that_stops_is_gone_though_a_stuck_sibling_has_its_connections(named, is_alive):
    async with open_database(named("stuck")) as sibling, jam() as stick:
        async with open_store(named("desk")) as first:
            await stick(sibling, until_taken=8)
            assert await is_alive(first.owners.own_id)
        assert await is_gone(is_alive, first.owners.own_id)
        async with open_store(named("desk")) as reloaded:
            assert await is_alive(reloaded.owners.own_id)
            assert await is_alive(sibling.presence.id)
            assert not await is_alive(first.owners.own_id)


async def test_reloads_leave_no_locks_behind(named):
    async with open_store(named("desk")) as sibling:
        for _ in range(10):
            async with open_store(named("ledger")) as reloaded:
                await submit(reloaded, agent="ledger")
        await submit(sibling)
        ours = f"locktype = 'advisory' AND pid = ANY(ARRAY{backends()})"
        # The sibling's own, and at most the word that the last has left.
        await eventually(lambda: len(sql(f"SELECT DISTINCT objid FROM pg_locks WHERE {ours}")) <= 2)


@pytest.mark.parametrize("lost", [LISTENER, f"NOT {LISTENER}"], ids=["listener", "pool"])
async def test_agents_are_alive_while_their_process_has_any_connection(named, is_alive, lost):
    async with open_store(named("idle")) as idle, open_store(named("desk")) as busy:
        await submit(busy)
        await eventually(lambda: set(backends(LISTENER)) & set(holders(busy.owners.own_id)))
        cut(lost)
        assert await is_alive(idle.owners.own_id)
        assert await is_alive(busy.owners.own_id)


async def test_after_all_connections_are_cut_an_agent_is_alive_again_before_it_writes(named):
    async with open_database(named("idle")) as idle, open_database(named("desk")) as busy:
        cut()
        assert await busy.write(None, lambda _: holders(busy.presence.id))
        await eventually(lambda: set(backends(LISTENER)) & set(holders(idle.presence.id)))


async def test_the_listener_outlasts_the_agent_that_opened_it_and_keeps_agents_apart(
    named, elsewhere, monkeypatch
):
    async def never(*_):
        await anyio.sleep_forever()

    monkeypatch.setattr(watch.Watches, "_poll", never)
    first = open_database(named("first"))
    await first.__aenter__()
    async with open_store(named("desk")) as reader, open_store(elsewhere) as writer:
        await first.__aexit__(None, None, None)
        await eventually(lambda: len(backends(f"{LISTENER} AND query <> ''")) == 2)
        task = await submit(writer)
        with anyio.fail_after(30), reader.watches.on(task) as seen:
            sql(f"NOTIFY tiny_harness, 'ledger {task.id} 99 FAILED'")
            sql("NOTIFY tiny_harness")
            await take_reply(writer, task)
            await seen.until(lambda: seen.state.terminal)
            assert seen.state is State.COMPLETED
