import asyncio
import os
import signal
import time
from contextlib import suppress

import pytest

from tests.support.postgres import backends
from tests.support.waiting import eventually
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.store import open_store
from tiny_harness.task.task import Owner


async def test_an_owner_that_is_alive_keeps_its_tasks_until_it_has_been_silent(store, twin):
    async with twin.owners.marked():
        owner = Owner(twin.owners.own_id, since=time.time() - 100)
        assert not await store.owners.has_left(owner, patience=200)
        assert await store.owners.has_left(owner, patience=50)
        await twin.owners.renew()
        assert not await store.owners.has_left(owner, patience=50)


async def test_many_who_look_at_once_all_see_that_an_owner_is_dead(settings, store):
    async with open_store(settings) as other, other.owners.marked():
        owner = Owner(other.owners.own_id, since=time.time())

    async def has_left():
        return await store.owners.has_left(owner, patience=600)

    # A PostgreSQL server that has just started takes nobody for dead.
    await eventually(has_left, timeout=30)
    assert all(await asyncio.gather(*(has_left() for _ in range(200))))


@pytest.mark.long
@pytest.mark.parametrize("settings", ["postgres"], indirect=True)
async def test_nobody_is_taken_for_dead_just_after_the_server_has_recovered_from_a_crash(store):
    stranger = Owner("one that has yet to connect again", since=time.time())

    async def has_left():
        with suppress(StoreUnavailable):
            return await store.owners.has_left(stranger, patience=600)

    async def is_given_time():
        return await has_left() is False

    await eventually(has_left)
    os.kill(backends()[0], signal.SIGKILL)
    await eventually(is_given_time)
    await eventually(has_left)
