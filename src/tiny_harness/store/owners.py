"""Whether the process that owns a task is still at work on it.

Each process has one mark for each agent, however many tasks it owns. The mark has two parts. A lock, which
the operating system or PostgreSQL frees, tells a dead process at once. A time, renewed while the process has
runners, tells a frozen one.
"""

import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, asynccontextmanager, suppress

import anyio
from sqlalchemy import Connection, delete, insert, select, update

from tiny_harness.concurrency import Threads
from tiny_harness.store.database import Database, StoreUnavailable
from tiny_harness.store.tables import micros, owners
from tiny_harness.task.task import Owner

RENEW_SECONDS = 3
_LAST_WRITE_SECONDS = 1


class Owners:
    def __init__(self, database: Database, agent: str) -> None:
        self.own_id = database.presence.id
        self._database = database
        self._agent = agent

    @asynccontextmanager
    async def marked(self, tools: Threads | None = None) -> AsyncGenerator[None]:
        """This process may own tasks while the body runs.

        The lock is kept until the threads of `tools` have ended too. They outlive a reload, and a check in
        another process must not take their calls for dead.
        """

        def enter(connection: Connection) -> None:
            for earlier in connection.scalars(select(owners.c.id).filter_by(agent=self._agent)).all():
                if not self._database.presence.is_held(connection, earlier):
                    self._remove(connection, earlier)
            connection.execute(insert(owners).values(agent=self._agent, id=self.own_id, seen_at=0))

        with ExitStack() as lock:
            lock.enter_context(self._database.presence.held())
            await self._database.write(self._agent, enter)
            try:
                yield
            finally:
                with anyio.move_on_after(_LAST_WRITE_SECONDS, shield=True), suppress(StoreUnavailable):
                    await self._database.write(None, lambda db: self._remove(db, self.own_id))
                if tools:
                    tools.when_idle(lock.pop_all().close)

    async def renew(self) -> None:
        def renew(connection: Connection) -> None:
            key, now = {"agent": self._agent, "id": self.own_id}, micros(time.time())
            if not connection.execute(update(owners).filter_by(**key).values(seen_at=now)).rowcount:
                connection.execute(insert(owners).values(**key, seen_at=now))  # It was taken for dead.

        await self._database.write(None, renew)

    async def has_left(self, owner: Owner, patience: float) -> bool:
        """Whether it is dead, or has given no sign of life for `patience` seconds."""

        def has_left(connection: Connection) -> bool:
            seen_at = connection.scalar(select(owners.c.seen_at).filter_by(agent=self._agent, id=owner.id))
            silence = time.time() - max(owner.since, (seen_at or 0) / 1e6)
            return silence > patience or not self._database.presence.is_held(connection, owner.id)

        return await self._database.read(has_left)

    async def is_alive(self, owner_id: str) -> bool:
        """Even if it is frozen."""
        return await self._database.read(lambda db: self._database.presence.is_held(db, owner_id))

    def _remove(self, connection: Connection, owner_id: str) -> None:
        connection.execute(delete(owners).filter_by(agent=self._agent, id=owner_id))
