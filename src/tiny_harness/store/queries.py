"""What a task's caller reads: its events, its history and text so far, and lists of tasks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import Connection, Select, bindparam, func, literal, select, tuple_

from tiny_harness.store import rows
from tiny_harness.store.database import Database
from tiny_harness.store.firings import last_task
from tiny_harness.store.tables import calls, events, tallies, tasks
from tiny_harness.task.events import Event
from tiny_harness.task.snapshot import MAX_WEIGHT, Snapshot
from tiny_harness.task.states import State
from tiny_harness.task.task import Task

_BATCH = 100
_LARGE_BATCH = 8
"""For rows that may each hold a whole message."""

_EVENTS = (
    select(events.c.body)
    .where(events.c.agent == bindparam("of"), events.c.task == bindparam("key"))
    .where(events.c.seq > bindparam("after"))
    .order_by(events.c.seq)
)
_NEXT_EVENTS = _EVENTS.limit(_BATCH)
_NEWEST_HISTORY = (
    _EVENTS.where(events.c.in_history, events.c.seq <= bindparam("upto"))
    .order_by(None)
    .order_by(events.c.seq.desc())
    .limit(_LARGE_BATCH)
)
_TEXT = _EVENTS.where(events.c.kind == "text", events.c.seq <= bindparam("upto"))


@dataclass(frozen=True)
class Filter:
    reporter: str | None = None
    context_id: str | None = None
    state: str | None = None
    since: int | None = None
    """In microseconds, like the cursor's time."""


@dataclass
class Listing:
    snapshots: list[Snapshot]
    total: int
    """How many tasks match, on all pages."""
    weight: int = 0
    has_more: bool = False


def tallied(agent: str) -> Select[str, int]:
    """How many tasks are in each state."""
    return select(tallies.c.state, func.sum(tallies.c.tasks)).filter_by(agent=agent).group_by("state")


class Queries:
    def __init__(self, database: Database, agent: str) -> None:
        self._read = database.read
        self._agent = agent

    async def events(self, task_id: str, after: int) -> list[Event]:
        """The next batch of events."""
        where = {"of": self._agent, "key": task_id, "after": after}
        return await self._read(lambda db: [*map(rows.EVENT.validate_json, db.scalars(_NEXT_EVENTS, where))])

    async def snapshot(self, task: Task, length: int | None = None, room: float = math.inf) -> Snapshot:
        return await self._read(lambda db: self._snapshot(db, task, length, room))

    async def listing(
        self, only: Filter, size: int, before: tuple[int, str] | None, length: int | None
    ) -> Listing:
        """A page with each task's history. It ends before it would weigh too much, but is never empty."""
        query, count = self._matching(only, before)

        def listing(db: Connection) -> Listing:
            page = Listing([], db.scalar(count) or 0)
            with db.execute(query.limit(size + 1).execution_options(yield_per=_LARGE_BATCH)) as found:
                for row in found:
                    page.has_more = True
                    if len(page.snapshots) == size:
                        break
                    task = rows.from_row(db, row, all_calls=True).task
                    snapshot = self._snapshot(db, task, length, MAX_WEIGHT)
                    weight = page.weight + snapshot.weight + len(row.body)
                    if page.snapshots and weight > MAX_WEIGHT:
                        break
                    page.snapshots.append(snapshot)
                    page.weight, page.has_more = weight, False
            return page

        return await self._read(listing)

    async def last_scheduled(self, reporter: str, context_id: str) -> Task | None:
        return await self._read(lambda db: last_task(db, self._agent, reporter, context_id))

    async def counts(self) -> dict[str, int]:
        found = await self._read(lambda connection: connection.execute(tallied(self._agent)).all())
        return {state.value: 0 for state in State} | {state: int(count) for state, count in found}

    async def unknown_count(self) -> int:
        """Of the calls whose outcome is unknown and not settled."""
        query = select(func.count()).where(calls.c.agent == self._agent, calls.c.unknown_at.is_not(None))
        return await self._read(lambda connection: connection.scalar(query)) or 0

    def _snapshot(self, db: Connection, task: Task, length: int | None, room: float) -> Snapshot:
        def read(query: Select[str], after: int, upto: int) -> list[str]:
            return [*db.scalars(query, {"of": self._agent, "key": task.id, "after": after, "upto": upto})]

        def newest_first() -> Iterator[Event]:
            upto = task.seq
            while True:
                for body in (batch := read(_NEWEST_HISTORY, 0, upto)):
                    yield (event := rows.EVENT.validate_json(body))
                    upto = event.seq - 1
                if len(batch) < _LARGE_BATCH:
                    return

        streams = task.text_from and task.state is not State.COMPLETED
        pieces = read(_TEXT, task.text_from - 1, task.seq) if streams else []
        return Snapshot.of(task, newest_first(), map(rows.EVENT.validate_json, pieces), length, room)

    def _matching(
        self, only: Filter, before: tuple[int, str] | None
    ) -> tuple[Select[*rows.TaskRow], Select[int]]:
        """The query for the tasks, the last changed first, and the one that counts them."""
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
        return matching.order_by(newest.desc(), tasks.c.task.desc()), count
