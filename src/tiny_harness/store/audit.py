"""The audit record. Its entries are written with the change that they tell of, and outlive their task."""

import time
from collections.abc import AsyncIterator, Sequence

from sqlalchemy import ColumnElement, Connection, delete, func, insert, literal, select, tuple_, update

from tiny_harness.store.database import Database
from tiny_harness.store.statement import insert_into
from tiny_harness.store.tables import audit, micros, settlements
from tiny_harness.task.audit import AuditEntry

_BATCH = 200
_ORDER = (audit.c.at, audit.c.task, audit.c.version, audit.c.position)
_COUNT_SETTLEMENT = insert_into(
    "harness_settlements",
    "agent, via, happened, calls",
    "ON CONFLICT (agent, via, happened) DO UPDATE SET calls = harness_settlements.calls + 1",
)


class Audit:
    def __init__(self, database: Database, agent: str) -> None:
        self._database = database
        self._agent = agent

    def save(self, connection: Connection, version: int, entries: Sequence[AuditEntry]) -> None:
        """In the transaction that saves that version of their task."""
        rows = [
            {
                "agent": self._agent,
                "task": entry.task_id,
                "version": version,
                "position": position,
                "at": micros(entry.at.timestamp()),
                "user_id": entry.user or "",
                "body": entry.model_dump_json(),
            }
            for position, entry in enumerate(entries)
        ]
        connection.execute(insert(audit), rows)
        settled = [{"via": e.via, "happened": e.happened} for e in entries if e.event == "settled"]
        _COUNT_SETTLEMENT.run(connection, [{"agent": self._agent, "calls": 1, **each} for each in settled])

    async def add(self, entry: AuditEntry) -> None:
        """For a change that is not made to a stored task. It comes before any entries of the task's own."""
        first = select(func.min(audit.c.version)).filter_by(agent=self._agent, task=entry.task_id)
        entry = entry.model_copy(update={"agent": self._agent})
        await self._database.write(
            f"{self._agent} audit", lambda db: self.save(db, min(db.scalar(first) or 0, 0) - 1, [entry])
        )

    def forget_in_task(self, connection: Connection, task_id: str, user_id: str) -> None:
        self._forget(connection, audit.c.task == task_id, user_id)

    async def forget_task(self, task_id: str, user_id: str) -> None:
        await self._database.write(None, lambda connection: self.forget_in_task(connection, task_id, user_id))

    async def forget(self, user_id: str) -> int:
        """Take the user out of the entries of their tasks, and say how many those were."""
        theirs = select(audit.c.task).filter_by(agent=self._agent, user_id=user_id).limit(_BATCH)
        which, total = (audit.c.user_id == user_id) & audit.c.task.in_(theirs.correlate(None)), 0
        while count := await self._database.write(None, lambda db: self._forget(db, which, user_id)):
            total += count
        return total

    async def settlements(self) -> dict[tuple[str, bool], int]:
        """How many there have ever been, by who found out and whether the call had happened."""
        query = select(settlements.c.via, settlements.c.happened, settlements.c.calls).filter_by(
            agent=self._agent
        )
        return await self._database.read(
            lambda db: {(via, happened): n for via, happened, n in db.execute(query)}
        )

    async def of(self, task_id: str) -> list[AuditEntry]:
        query = select(audit.c.body).filter_by(agent=self._agent, task=task_id)
        query = query.order_by(audit.c.version, audit.c.position)
        return await self._database.read(lambda db: [*map(AuditEntry.model_validate_json, db.scalars(query))])

    async def entries(self, since: float, user: str | None) -> AsyncIterator[AuditEntry]:
        """The oldest first."""
        first = select(audit.c.body, *_ORDER).filter_by(agent=self._agent).where(audit.c.at >= micros(since))
        query = first = (first.filter_by(user_id=user) if user else first).order_by(*_ORDER).limit(_BATCH)
        while batch := await self._database.read(lambda db, query=query: db.execute(query).all()):
            for row in batch:
                yield AuditEntry.model_validate_json(row.body)
            query = first.where(tuple_(*_ORDER) > tuple_(*map(literal, batch[-1][1:])))

    async def prune(self, older_than: float) -> None:
        old = (audit.c.agent == self._agent, audit.c.at < micros(time.time() - older_than))
        oldest = select(audit.c.at).where(*old).order_by(audit.c.at).limit(_BATCH)
        while times := await self._database.read(lambda db: db.scalars(oldest).all()):
            batch = delete(audit).where(*old, audit.c.at <= times[-1])
            await self._database.write(None, lambda db, batch=batch: db.execute(batch))

    def _forget(self, connection: Connection, which: ColumnElement[bool], user_id: str) -> int:
        found = connection.execute(select(audit).where(audit.c.agent == self._agent, which)).all()
        for row in found:
            entry = AuditEntry.model_validate_json(row.body).without(user_id)
            key = {"agent": self._agent, "task": row.task, "version": row.version, "position": row.position}
            connection.execute(
                update(audit).filter_by(**key).values(user_id="", body=entry.model_dump_json())
            )
        return len(found)
