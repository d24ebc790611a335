"""What an operator reads: the tasks of all participants."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, Select, Table, exists, func, literal, select, tuple_

from tiny_harness.store import rows
from tiny_harness.store.database import Database
from tiny_harness.store.queries import tallied
from tiny_harness.store.tables import events, flags, micros, tasks
from tiny_harness.store.tries import in_conversation
from tiny_harness.task.events import MessageReceived
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Trouble
from tiny_harness.task.troubles import Wait

_ROWS_AT_ONCE = 50


class Place(NamedTuple):
    """Of a task in a list. The greatest comes first."""

    changed_at: int
    task_id: str


@dataclass(frozen=True)
class Wanted:
    user: str | None = None
    state: State | None = None
    outcome: Trouble | None = None
    waiting: Wait | None = None
    since: float | None = None
    older_than: float | None = None
    """These two are in seconds, and bound the time since the last change of status."""


class Search:
    def __init__(self, database: Database, agent: str) -> None:
        self._read, self._agent = database.read, agent

    async def places(self, wanted: Wanted, limit: int, after: Place | None = None) -> list[Place]:
        """The last changed first. Each state is one range of an index, so no other task is read."""
        states = [wanted.state] if wanted.state else list(State)
        queries = [self._matching(wanted, state, after).limit(limit) for state in states]
        found = await self._read(lambda db: [Place(*row) for query in queries for row in db.execute(query)])
        return sorted(found, reverse=True)[:limit]

    async def counts(self, user: str | None, since: float | None) -> dict[str, int]:
        """Of the tasks in each state, and of those with each flag."""

        def count(table: Table, by: str) -> Select[str, int]:
            query = select(table.c[by], func.count()).filter_by(agent=self._agent).group_by(by)
            if since is not None:
                query = query.where(table.c.status_at >= micros(time.time() - since))
            return query if user is None else query.filter_by(user_id=user)

        by_state = count(tasks, "state") if user or since is not None else tallied(self._agent)
        queries = by_state, count(flags, "flag")
        return await self._read(lambda db: {key: int(n) for query in queries for key, n in db.execute(query)})

    async def tasks(self, ids: Sequence[str]) -> list[Task]:
        """Without their calls and their counters. Those that have been deleted are left out."""

        def read(connection: Connection) -> list[Task]:
            ours = select(tasks.c.body).filter_by(agent=self._agent)
            batches = (ids[start : start + _ROWS_AT_ONCE] for start in range(0, len(ids), _ROWS_AT_ONCE))
            return [
                Task.model_validate_json(body)
                for batch in batches
                for body in connection.scalars(ours.where(tasks.c.task.in_(batch))).all()
            ]

        return await self._read(read)

    async def of_user(self, user_id: str) -> list[str]:
        query = select(tasks.c.task).filter_by(agent=self._agent, user_id=user_id)
        return await self._read(lambda db: [*db.scalars(query.order_by(tasks.c.created_at))])

    async def in_conversation(self, task: Task) -> list[str]:
        query = select(tasks.c.task).where(*in_conversation(task))
        return await self._read(lambda db: [*db.scalars(query.order_by(tasks.c.created_at))])

    async def first_message_id(self, task_id: str) -> str:
        query = select(events.c.body).filter_by(agent=self._agent, task=task_id, kind="message")
        body = await self._read(lambda db: db.scalar(query.order_by(events.c.seq).limit(1)))
        event = body and rows.EVENT.validate_json(body)
        return str(event.message.get("messageId", "")) if isinstance(event, MessageReceived) else ""

    def _matching(self, wanted: Wanted, state: State, after: Place | None) -> Select[int, str]:
        flag = wanted.outcome or wanted.waiting
        table = flags if flag else tasks
        order = (table.c.status_at, table.c.task)
        equal = {"agent": self._agent, "state": state.value, "flag": flag, "user_id": wanted.user}
        query = select(*order).filter_by(**{key: value for key, value in equal.items() if value is not None})
        if wanted.outcome and wanted.waiting:
            other = flags.alias()
            same_task = (other.c.agent == self._agent, other.c.task == flags.c.task)
            query = query.where(exists().where(*same_task, other.c.flag == wanted.waiting))
        if wanted.since is not None:
            query = query.where(table.c.status_at >= micros(time.time() - wanted.since))
        if wanted.older_than is not None:
            query = query.where(table.c.status_at <= micros(time.time() - wanted.older_than))
        if after:
            query = query.where(tuple_(*order) < tuple_(*map(literal, after)))
        return query.order_by(*(column.desc() for column in order))
