"""Finding stranded tasks, and noting the heartbeat. A parked task is visited only when it is overdue."""

import time
from collections.abc import Collection

from sqlalchemy import Connection, delete, insert, select, update

from tiny_harness.store.database import Database
from tiny_harness.store.statement import Statement
from tiny_harness.store.tables import UNFINISHED, agents, micros, tasks

_BATCH = 200
_OVERDUE_SECONDS = 60
_CLEAR_MARK = Statement[None](
    "UPDATE harness_tasks SET pending_wake = 0 WHERE agent = :agent AND task = :task AND pending_wake = :mark"
)


class Upkeep:
    def __init__(self, database: Database, agent: str) -> None:
        self._database = database
        self._agent = agent

    async def adopt(self, temporal: str) -> None:
        """Note where the workflows run, and count as stranded the tasks that may have none there.

        That is every busy task, since either database may have been restored from a backup. A reply starts a
        parked task's workflow anyway, so those count only in a new place, to get their timers back.
        """
        known = select(agents.c.temporal).filter_by(agent=self._agent)
        strand = update(tasks).filter_by(agent=self._agent).values(pending_wake=tasks.c.version)

        def adopt(connection: Connection) -> None:
            connection.execute(strand.where(tasks.c.busy))
            if connection.scalar(known) != temporal:
                connection.execute(strand.where(tasks.c.state.in_(UNFINISHED)))
                connection.execute(delete(agents).filter_by(agent=self._agent))
                connection.execute(insert(agents).values(agent=self._agent, temporal=temporal))

        await self._database.write(self._agent, adopt)

    async def strand_overdue(self) -> None:
        """A parked task's timer is lost if its workflow was terminated, or the store is from a backup."""
        overdue = (tasks.c.agent == self._agent, tasks.c.wake_at < micros(time.time() - _OVERDUE_SECONDS))
        if await self._database.read(lambda db: db.scalar(select(tasks.c.task).where(*overdue).limit(1))):
            strand = update(tasks).where(*overdue).values(pending_wake=tasks.c.version)
            await self._database.write(self._agent, lambda connection: connection.execute(strand))

    async def stranded(self) -> list[tuple[str, int]]:
        """A batch of tasks with a change that their workflow may not know of, and that change's version."""
        query = select(tasks.c.task, tasks.c.pending_wake).filter_by(agent=self._agent)
        query = query.where(tasks.c.pending_wake > 0).limit(_BATCH)
        return await self._database.read(lambda db: [(task, version) for task, version in db.execute(query)])

    async def woken(self, marks: Collection[tuple[str, int]]) -> None:
        """Temporal has confirmed these wakes. A task that has had a newer change since keeps its mark."""
        # Sorted, so that two transactions never take these row locks in opposite orders.
        cleared = [{"agent": self._agent, "task": task_id, "mark": mark} for task_id, mark in sorted(marks)]
        if cleared:
            await self._database.write(None, lambda connection: _CLEAR_MARK.run(connection, cleared))

    async def beat(self) -> None:
        statement = update(agents).filter_by(agent=self._agent).values(heartbeat_at=micros(time.time()))
        await self._database.write(self._agent, lambda connection: connection.execute(statement))

    async def last_beat(self) -> float | None:
        query = select(agents.c.heartbeat_at).filter_by(agent=self._agent)
        at = await self._database.read(lambda connection: connection.scalar(query))
        return None if at is None else at / 1e6
