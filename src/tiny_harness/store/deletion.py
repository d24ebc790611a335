"""Deleting tasks: old ones, one that an operator names, and those of a user who is erased."""

import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import Connection, delete, func, select

from tiny_harness.store import rows
from tiny_harness.store.audit import Audit
from tiny_harness.store.database import Database
from tiny_harness.store.files import Files
from tiny_harness.store.tables import ENDED, micros, tallies, tasks
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.task import Task

_BATCH = 200


class Deletion:
    def __init__(self, database: Database, agent: str, files: Files, audit: Audit) -> None:
        self._database, self._agent = database, agent
        self._files, self._audit = files, audit

    async def prune(self, older_than: float) -> None:
        cutoff, has_deleted = micros(time.time() - older_than), False
        query = select(tasks.c.task).where(
            tasks.c.agent == self._agent,
            tasks.c.state.in_(ENDED),
            tasks.c.status_at < cutoff,
            ~tasks.c.busy,
        )
        while expired := await self._database.read(lambda db: db.scalars(query.limit(_BATCH)).all()):
            has_deleted = True
            for task_id in expired:
                await self._delete(task_id, lambda _connection, _task: None)
        if has_deleted:
            await self._forget_reporters()
        await self._files.delete_unclaimed()

    async def purge(self, task_id: str, entry: AuditEntry) -> None:
        def record(connection: Connection, task: Task) -> None:
            task.new_changes.append(entry)
            self._audit.save(connection, task.version + 1, task.new_audit)

        await self._delete(task_id, record)
        await self.leave_no_trace()

    async def erase(self, task_id: str, user_id: str, entry: AuditEntry) -> None:
        """Call `leave_no_trace` after the user's last task."""

        def record(connection: Connection, task: Task) -> None:
            self._audit.forget_in_task(connection, task.id, user_id)
            about = {"agent": self._agent, "task_id": task.id}
            self._audit.save(connection, task.version + 1, [entry.model_copy(update=about)])

        await self._delete(task_id, record)

    async def leave_no_trace(self) -> None:
        await self._forget_reporters()
        await self._database.scrub()

    async def _delete(self, task_id: str, record: Callable[[Connection, Task], None]) -> None:
        def delete_rows(connection: Connection) -> None:
            task = rows.load(connection, self._agent, task_id, all_calls=False, to_change=True).task
            record(connection, task)
            rows.erase(connection, task)

        await self._files.delete_of(task_id)  # First, so that a crash leaves none without its task.
        with suppress(rows.UnknownTask):
            await self._database.write(rows.lock_name(self._agent, task_id), delete_rows)

    async def _forget_reporters(self) -> None:
        """Those with no task left. One state at a time, so that no lock is taken out of order."""
        ours = tallies.c.agent == self._agent
        gone = select(tallies.c.reporter).where(ours).group_by(tallies.c.reporter)
        gone = gone.having(func.max(tallies.c.tasks) == 0).correlate(None)
        empty = (ours, tallies.c.tasks == 0, tallies.c.reporter.in_(gone))
        states = select(tallies.c.state).where(*empty).distinct()
        for state in await self._database.read(lambda connection: connection.scalars(states).all()):
            statement = delete(tallies).where(*empty, tallies.c.state == state)
            await self._database.write(None, lambda db, statement=statement: db.execute(statement))
