"""The audit record. Its entries are written with the change that they tell of, and outlive their task."""

import time
from collections.abc import AsyncIterator, Sequence

from sqlalchemy import Connection, delete, insert, literal, select, tuple_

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
