"""The runner: it takes a task's steps, and makes each step's calls together, until the task ends or waits."""

from collections.abc import Awaitable

import anyio
from anyio.abc import TaskGroup

from tiny_harness.agent.agent import Agent
from tiny_harness.agent.attempt import Attempt
from tiny_harness.calls.advance import advance
from tiny_harness.runner.step import Steps
from tiny_harness.store.watch import Watch
from tiny_harness.task.states import Overtaken
from tiny_harness.task.task import Task

BRIEF_SECONDS = 1
"""A runner sits out a wait this short, which would cost more as a timer in Temporal."""


def has_work(task: Task) -> bool:
    seconds = task.seconds_to_work()
    return seconds is not None and seconds <= BRIEF_SECONDS


class Runner:
    def __init__(self, agent: Agent, claimed: Task, watch: Watch) -> None:
        self._attempt = Attempt(agent, claimed, watch)
        self._steps = Steps(self._attempt)
        self._watch, self._stopping = watch, agent.stopping
        self._busy_calls: set[int] = set()

    async def run(self) -> None:
        """A stop or a takeover starts nothing more. Calls that are running are still seen to their end."""
        attempt, watch = self._attempt, self._watch
        async with anyio.create_task_group() as group:
            while self._busy_calls or (attempt.is_newest and not attempt.task.is_over):
                if watch.version > attempt.task.version:
                    await attempt.reload()
                else:
                    await self._unless_overtaken(self._go_on(group))

    async def _go_on(self, group: TaskGroup) -> None:
        """Do the one thing that is due, or wait for it, or give the task up."""
        attempt, task, busy = self._attempt, self._attempt.task, self._busy_calls
        may_start = attempt.is_newest and not self._stopping.is_set()
        seconds = task.seconds_to_work(but=busy) if may_start else None
        if seconds == 0:
            await self._do_what_is_due(group)
        elif busy or (may_start and has_work(task)):
            await self._wait(seconds)
        else:
            await attempt.change(self._leave)

    async def _do_what_is_due(self, group: TaskGroup) -> None:
        task, busy = self._attempt.task, self._busy_calls
        if task.is_overdue:
            await self._attempt.change(Task.enforce_deadline)
        elif not task.is_stepping:
            for call in task.due_calls(but=busy):
                busy.add(call.number)
                group.start_soon(self._advance, call.number)
        elif busy:  # The last call has stored its result, and is about to return.
            await self._wait(None)
        else:
            await self._steps.take()

    async def _advance(self, number: int) -> None:
        try:
            # A cancel may have come in since the call was found to be due.
            if any(call.number == number for call in self._attempt.task.open_calls):
                await self._unless_overtaken(advance(self._attempt, number))
        finally:
            self._busy_calls.remove(number)
            self._watch.wake()

    async def _wait(self, seconds: float | None) -> None:
        with anyio.move_on_after(seconds):
            await self._watch.woken()

    def _leave(self, task: Task) -> None:
        """Give the task up, unless news has come meanwhile. Any later news starts a new runner."""
        if self._stopping.is_set() or not has_work(task):
            task.owner = None

    async def _unless_overtaken(self, work: Awaitable[None]) -> None:
        version = self._attempt.task.version
        try:
            await work
        except Overtaken as refusal:
            await self._attempt.reload()
            if self._attempt.task.version == version:  # Trying again would only be refused again.
                raise RuntimeError(
                    "The task's rules refused a change, though nothing overtook it."
                ) from refusal
