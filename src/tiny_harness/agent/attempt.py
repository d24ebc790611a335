"""One runner's hold on a task. Its steps and calls read and write the task through this."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio

from tiny_harness.agent.agent import Agent
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.store import Edit
from tiny_harness.store.watch import Watch
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Entry
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 0.5


class Attempt:
    def __init__(self, agent: Agent, claimed: Task, watch: Watch) -> None:
        self.agent, self.watch = agent, watch
        self.number = claimed.attempt
        self.new_entries: dict[int, Entry] = dict(claimed.new_entries)
        """What it has added to the transcript since its last step, which then need not be read back."""

    @property
    def task(self) -> Task:
        """As this process last read or wrote it."""
        return self.watch.task

    @property
    def is_newest(self) -> bool:
        return self.task.attempt == self.number and self.task.owner is not None

    async def change(self, edit: Edit) -> None:
        """Raises Overtaken if a newer attempt has the task."""

        def fenced(task: Task) -> None:
            task.check_attempt(self.number)
            edit(task)

        task = await self.insist(lambda: self.agent.store.change(self.task.id, fenced, all_calls=False))
        self.new_entries |= task.new_entries

    async def reload(self) -> None:
        store = self.agent.store
        store.watches.committed(await self.insist(lambda: store.get(self.task.id, all_calls=False)))

    async def dollars_left_today(self) -> float | None:
        """Of the user's daily limit, if there is one."""
        if (limit := self.agent.settings.budget.daily_cost_per_user) is None:
            return None
        return limit - await self.insist(lambda: self.agent.store.spending.today(self.task.user_id))

    async def insist(self, use_store: Callable[[], Awaitable[T]]) -> T:
        """Try until the store is back or a stop begins. A lost write may be the only proof of a refund."""
        warned = False
        while True:
            try:
                return await use_store()
            except StoreUnavailable as error:
                if self.agent.stopping.is_set():
                    raise
                if not warned:
                    log.warning("%s", error)
                warned = True
                await anyio.sleep(_RETRY_SECONDS)

    def while_wanted(
        self, *, end_grace: float = 0, stop_grace: float = 0
    ) -> AbstractAsyncContextManager[None]:
        """Cut the body short at the task's deadline, or some seconds after it ends or a stop begins."""
        return self.watch.while_wanted(self.agent.stopping, end_grace=end_grace, stop_grace=stop_grace)
