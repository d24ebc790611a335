"""The connections to PostgreSQL, which the agents of a process share if they name the same URL."""

import asyncio
import threading
from collections.abc import Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sqlalchemy import URL, Engine, event

from tiny_harness.concurrency import FairSlots
from tiny_harness.store.listener import Listener
from tiny_harness.store.presence import SessionLocks

if TYPE_CHECKING:
    import psycopg

SLOTS = 8
"""Connections for reading, and as many for writing. Reads then go on while all writes wait for a lock."""


class Pool:
    """Take one of its slots before a connection, so that no agent can have them all."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.readers, self.writers = FairSlots(SLOTS), FairSlots(SLOTS)
        self.users = 0
        self._locks = SessionLocks()
        self.listener = Listener(engine, self._locks)
        event.listen(engine, "checkout", self._checked_out)

    @contextmanager
    def hold(self, holder: str) -> Generator[None]:
        """Keep the pool open, and the holder's lock on its connections. Any thread may leave it."""
        with shared_pool(self.engine):
            self._locks.add(holder)
            self.listener.wake()
            try:
                yield
            finally:
                self._locks.remove(holder)
                self.listener.wake()

    def _checked_out(self, connection: "psycopg.Connection", _record: object, _proxy: object) -> None:
        self._locks.update(connection)


_pools: dict[tuple[asyncio.AbstractEventLoop, URL], Pool] = {}
_counting = threading.Lock()


@contextmanager
def shared_pool(engine: Engine) -> Generator[Pool]:
    """This event loop's pool for the engine's URL. The last to leave closes it, so leave it in a thread."""
    key = (asyncio.get_running_loop(), engine.url)
    with _counting:
        pool = _pools[key] = _pools.get(key) or Pool(engine)
        pool.users += 1
    try:
        yield pool
    finally:
        with _counting:
            pool.users -= 1
            if is_last := not pool.users:
                del _pools[key]
        if is_last:
            pool.engine.dispose()
            pool.listener.close()
