"""What a task's caller reads: its events, its history and text so far, and lists of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, Select, bindparam, func, literal, select, tuple_

from tiny_harness.store import rows
from tiny_harness.store.database import Database
from tiny_harness.store.tables import events, tallies, tasks
from tiny_harness.task.events import Event
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.states import State
from tiny_harness.task.task import Task

_BATCH = 100

_EVENTS = (
    select(events.c.body)
    .where(events.c.agent == bindparam("of"), events.c.task == bindparam("key"))
    .where(events.c.seq > bindparam("after"))
    .order_by(events.c.seq)
)
_NEXT_EVENTS = _EVENTS.limit(_BATCH)
_HISTORY = _EVENTS.where(events.c.in_history, events.c.seq <= bindparam("upto"))
_TEXT = _EVENTS.where(events.c.kind == "text", events.c.seq <= bindparam("upto"))


@dataclass(frozen=True)
class Filter:
    reporter: str | None = None
    context_id: str | None = None
    state: str | None = None
    since: int | None = None
    """In microseconds, like the cursor's time."""


class Queries:
    def __init__(self, database: Database, agent: str) -> None:
        self._read = database.read
        self._agent = agent

    async def events(self, task_id: str, after: int) -> list[Event]:
        """The next batch of events."""
        where = {"of": self._agent, "key": task_id, "after": after}
        return await self._read(lambda db: [*map(rows.EVENT.validate_json, db.scalars(_NEXT_EVENTS, where))])

    async def snapshots(self, of: Sequence[Task], *, history: bool = True) -> list[Snapshot]:
        def read(connection: Connection, query: Select[str], task: Task, after: int) -> list[Event]:
            where = {"of": self._agent, "key": task.id, "after": after, "upto": task.seq}
            return [*map(rows.EVENT.validate_json, connection.scalars(query, where))]

        def snapshot(connection: Connection, task: Task) -> Snapshot:
            streams = task.text_from and task.state is not State.COMPLETED
            pieces = read(connection, _TEXT, task, task.text_from - 1) if streams else []
            dialogue = read(connection, _HISTORY, task, 0) if history else []
            return Snapshot.of(task, [*dialogue, *pieces])

        return await self._read(lambda connection: [snapshot(connection, task) for task in of])

    async def page(
        self, only: Filter, size: int, before: tuple[int, str] | None = None
    ) -> tuple[list[Task], int]:
        """Up to `size` tasks, the last changed first, and how many match in all."""
        by_tally = {"agent": self._agent, "reporter": only.reporter, "state": only.state}
        by_tally = {name: value for name, value in by_tally.items() if value is not None}
        narrower = [tasks.c.context == only.context_id] if only.context_id else []
        if only.since is not None:
            narrower.append(tasks.c.status_at >= only.since)
        matching = rows.TASK_ROWS.filter_by(**by_tally).where(*narrower)
        if narrower:
            count = matching.with_only_columns(func.count(), maintain_column_froms=True)
        else:
            count = select(func.sum(tallies.c.tasks)).filter_by(**by_tally)
        if before:
            matching = matching.where(tuple_(tasks.c.status_at, tasks.c.task) < tuple_(*map(literal, before)))
        # A context has few tasks. The sum keeps the planner from walking all the reporter's in time order.
        newest = tasks.c.status_at + 0 if only.context_id else tasks.c.status_at
        query = matching.order_by(newest.desc(), tasks.c.task.desc()).limit(size)

        def page(db: Connection) -> tuple[list[Task], int]:
            found = [rows.from_row(db, row, all_calls=True).task for row in db.execute(query).all()]
            return found, db.scalar(count) or 0

        return await self._read(page)

    async def counts(self) -> dict[str, int]:
        query = (
            select(tallies.c.state, func.sum(tallies.c.tasks)).filter_by(agent=self._agent).group_by("state")
        )
        found = await self._read(lambda connection: connection.execute(query).all())
        return {state.value: 0 for state in State} | {state: int(count) for state, count in found}
