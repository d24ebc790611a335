"""Finding tasks across agents."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Self, get_args

from pydantic import BaseModel, field_serializer

from tiny_harness.operations.chains import with_settlements
from tiny_harness.operations.fleet import Fleet, Member
from tiny_harness.store.search import Place, Wanted
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Trouble
from tiny_harness.task.troubles import Wait, troubles_of, wait_of
from tiny_harness.task.waiting import moment


class ListedTask(BaseModel):
    id: str
    state: State
    participant: str
    user: str
    context_id: str
    goal: str
    updated_at: datetime
    agent: str
    outcomes: list[Trouble]
    waiting: Wait | None
    is_delegated: bool
    retry_of: str | None
    retried_as: str | None

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(
            id=task.id,
            state=task.state,
            participant=task.reporter,
            user=task.user_id,
            context_id=task.context_id,
            goal=task.goal,
            updated_at=moment(task.status.at),
            agent=task.agent,
            outcomes=troubles_of(task),
            waiting=wait_of(task),
            is_delegated=bool(task.budget.ancestors),
            retry_of=task.retry_of,
            retried_as=task.retried_as,
        )

    @field_serializer("updated_at")
    def _in_seconds(self, at: datetime) -> str:
        return at.isoformat(timespec="seconds")


@dataclass(frozen=True)
class TaskPage:
    tasks: list[ListedTask]
    next: Place | None
    """Where the next page begins, if there is one."""


async def find_tasks(fleet: Fleet, wanted: Wanted, limit: int, after: Place | None = None) -> TaskPage:
    """The last changed first."""
    listed: list[ListedTask] = []
    while room := limit - len(listed):
        found = [
            (place, member)
            for member in fleet.chosen
            for place in await member.store.search.places(wanted, room + 1, after)
        ]
        found.sort(key=lambda each: each[0], reverse=True)
        tasks = await _load(fleet, found[:room])
        listed += [ListedTask.of(task) for task in tasks if wanted.outcome in (None, *troubles_of(task))]
        if len(found) <= room:
            return TaskPage(listed, None)
        after = found[room - 1][0]
    return TaskPage(listed, after)


async def count_tasks(fleet: Fleet, user: str | None, since: float | None) -> dict[str, dict[str, int]]:
    """How many tasks each value of the filters `state`, `outcome` and `waiting` would find."""
    found = Counter[str]()
    for member in fleet.chosen:
        found.update(await member.store.search.counts(user, since))
    filters = {"state": State, "outcome": get_args(Trouble), "waiting": get_args(Wait)}
    return {name: {value: found[value] for value in values} for name, values in filters.items()}


async def _load(fleet: Fleet, places: list[tuple[Place, Member]]) -> list[Task]:
    by_id: dict[str, Task] = {}
    for member in fleet.chosen:
        for task in await member.store.search.tasks([at.task_id for at, whose in places if whose is member]):
            whole = await member.find(task.id) if task.unknown_calls else None
            by_id[task.id] = (await with_settlements(fleet, whole)).task if whole else task
    return [by_id[place.task_id] for place, _ in places if place.task_id in by_id]
