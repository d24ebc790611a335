"""An agent's runners. They belong to the agent, so no trouble with Temporal interrupts one."""

import contextvars
import time
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from tiny_harness.agent.agent import Agent
from tiny_harness.concurrency import owning
from tiny_harness.errors import root_cause
from tiny_harness.runner.runner import Runner, has_work
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.owners import RENEW_SECONDS
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task import progress
from tiny_harness.task.failures import INTERNAL_ERROR
from tiny_harness.task.states import CallState, Overtaken, State
from tiny_harness.task.task import Task
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.spans import within

log = get_logger(__name__)

SILENT_OWNER_SECONDS = 10
"""How long a frozen owner keeps a task. A model call can safely be made again."""
SILENT_DURING_CALL_SECONDS = 45
"""The same, while it has a call running. A takeover puts that call in doubt, so this is longer."""
_LOOK_SECONDS = 1
_QUEUED_SECONDS = 10
"""Until a workflow looks at a queued task again. The task itself starts as soon as it has a slot."""


@dataclass
class _Run:
    task: Task | None
    """As it was last seen, or None if it could not be read."""
    again: bool = False
    """Look at the task once more before the run ends."""
    queued: bool = False
    """It waits for a slot."""
    missing: bool = False
    """The store does not have the task."""
    ended: anyio.Event = field(default_factory=anyio.Event)


@dataclass(frozen=True)
class Pause:
    """The task is not over. Look at it again after this long, or with None only when it has news."""

    seconds: float | None


class Runners:
    def __init__(self, agent: Agent, group: TaskGroup) -> None:
        self._agent, self._store, self._group = agent, agent.store, group
        self._runs: dict[str, _Run] = {}
        # A runner outlives the request that starts it, so it must not inherit that request's span.
        self._context = contextvars.copy_context()

    def claim_new(self, task: Task) -> None:
        """Take a task that is not stored yet, so that its first commit also begins its first step."""
        if self._agent.runner_slots.has_room(task.user_id) and not task.state.terminal:
            self._claim(task)

    def start(self, task_id: str, claimed: Task | None = None) -> _Run:
        """Have the task driven here, unless it has nothing to do or another process is driving it."""
        if run := self._runs.get(task_id):
            run.again = True  # Its runner may be leaving at this very moment.
        else:
            run = self._runs[task_id] = _Run(claimed)
            self._context.run(self._group.start_soon, self._run, task_id, run)
        return run

    async def join(self, task_id: str) -> Pause | None:
        """Start the task's runner or wait for the one that it has, here or elsewhere.

        None if the task is over. Raises UnknownTask if the store does not have it.
        """
        while True:
            run = self.start(task_id)
            while not run.ended.is_set():
                if run.queued and run.task:  # A long queue must not hold all of the worker's activities.
                    return Pause(min(max(_QUEUED_SECONDS, (time.time() - run.task.status.at) / 4), 60))
                with anyio.move_on_after(_LOOK_SECONDS):
                    await run.ended.wait()
            if run.missing:
                raise UnknownTask
            if run.task and run.task.is_over:
                return None
            if not run.task:
                raise StoreUnavailable("The task's runner could not use the store.")
            if self._agent.stopping.is_set() and run.task.owner:
                return Pause(0)
            if not run.task.owner:
                return Pause(run.task.seconds_to_work())
            await anyio.sleep(_LOOK_SECONDS)

    async def drained(self) -> None:
        """Returns after a stop has begun, once the last runner has left."""
        await self._agent.stopping.wait()
        while self._runs:
            await next(iter(self._runs.values())).ended.wait()

    async def keep_renewing_mark(self) -> None:
        while True:
            await anyio.sleep(RENEW_SECONDS)
            if self._runs:
                with suppress(StoreUnavailable):
                    await self._store.owners.renew()

    async def _run(self, task_id: str, run: _Run) -> None:
        with acting_as(self._agent.settings.agent.id, task_id):
            try:
                run.task = await self._drive(task_id, run, claimed=run.task)
                while run.again and not run.task.is_over:
                    run.again = False
                    run.task = await self._drive(task_id, run, claimed=None)
            except Exception as errors:
                await self._failed(task_id, run, root_cause(errors))
            finally:
                del self._runs[task_id]
                run.ended.set()

    async def _drive(self, task_id: str, run: _Run, claimed: Task | None) -> Task:
        run.task = task = claimed or await self._store.get(task_id, all_calls=False)
        if not (claimed or await self._may_take(task)):
            return task
        run.queued = not self._agent.runner_slots.has_room(task.user_id)
        async with self._agent.runner_slots.one_for(task.user_id):
            run.queued = False
            claimed = claimed or await self._take(task)
            if not claimed:
                run.again = not self._agent.stopping.is_set()
                return task
            with self._store.watches.on(claimed) as watch, within(task.trace):
                await Runner(self._agent, claimed, watch).run()
                return watch.task

    async def _may_take(self, task: Task) -> bool:
        if self._agent.stopping.is_set() or task.is_over:
            return False
        if task.owner is None:
            return has_work(task)
        if task.owner.id == self._store.owners.own_id:
            return True
        patience = SILENT_OWNER_SECONDS
        if any(call.state is CallState.RUNNING for call in task.open_calls):
            settings = self._agent.settings
            longest = max([settings.tools.timeout, *(server.timeout for server in settings.mcp.values())])
            patience = max(patience, min(longest, SILENT_DURING_CALL_SECONDS))
        return await self._store.owners.has_left(task.owner, patience)

    async def _take(self, seen: Task) -> Task | None:
        """None if another process was quicker, if the owner has written since, or if a stop has begun."""

        def claim(task: Task) -> None:
            task.check_attempt(seen.attempt)
            if task.owner and task.version > seen.version + 1:  # One more is this change itself.
                raise Overtaken
            self._claim(task)

        with suppress(Overtaken):
            if not self._agent.stopping.is_set():
                return await self._store.change(seen.id, claim, all_calls=False)
        return None

    def _claim(self, task: Task) -> None:
        progress.claim(task, self._store.owners.own_id, self._agent.commands.descriptions)

    async def _failed(self, task_id: str, run: _Run, error: BaseException) -> None:
        if isinstance(error, UnknownTask):
            run.missing = True
            return
        run.task = None
        if isinstance(error, StoreUnavailable):
            log.warning("%s", error)
            return
        # Our own fault would only repeat, so the task fails instead of hanging.
        log.error("a task met an internal error", exc_info=error)
        with suppress(Overtaken, StoreUnavailable, UnknownTask):
            await self._store.change(task_id, lambda task: task.end(State.FAILED, f"{INTERNAL_ERROR}."))


@asynccontextmanager
async def open_runners(agent: Agent) -> AsyncGenerator[Runners]:
    """Leaving cancels the runners that are left, so await `drained` first."""
    async with agent.store.owners.marked(agent.toolbox.threads), owning() as group:
        runners = Runners(agent, group)
        group.start_soon(runners.keep_renewing_mark)
        yield runners
