"""Getting a stored change acted on: the task's runner starts here, and its workflow is told at the same time.

The change is stored with a pending wake, which is cleared once Temporal has confirmed it. If a crash or an
outage leaves one behind, the task is stranded, and the next start or heartbeat dispatches it again.
"""

import contextvars
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup
from temporalio.service import RPCError

from tiny_harness.concurrency import owning
from tiny_harness.durable.temporal import Temporal
from tiny_harness.runner.runners import Runners
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.store.store import Store
from tiny_harness.task.task import Task
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

_FIRST_VERSION = 1
_UNCONFIRMED_WAKES = 16
_ROOM_SECONDS = 1
_CLEAR_SECONDS = 0.25
_LAST_WAKES_SECONDS = 2
_RECHECK_SECONDS = 30
_RETRY_SECONDS = 2
_WAKES_AT_ONCE = 8


class Dispatcher:
    def __init__(self, temporal: Temporal, store: Store, runners: Runners | None, group: TaskGroup) -> None:
        self.temporal = temporal
        self._store, self._runners, self._group = store, runners, group
        self._context = contextvars.copy_context()
        self._unconfirmed = 0
        self._confirmed: list[tuple[str, int]] = []
        self._answered = anyio.Event()

    async def wait_for_room(self) -> None:
        """Hold new work back while Temporal lags, so that tasks do not run ever further ahead of it."""
        with anyio.move_on_after(_ROOM_SECONDS):
            while self._unconfirmed >= _UNCONFIRMED_WAKES:
                await self._answered.wait()

    def claim_new(self, task: Task) -> None:
        if self._runners:
            self._runners.claim_new(task)

    def dispatch(self, task: Task, *, claimed: bool = False) -> None:
        """Call this right after the commit. `claimed` says that `claim_new` took the task."""
        if task.pending_wake:
            if self._runners:
                self._runners.start(task.id, task if claimed else None)
            self._unconfirmed += 1
            self._context.run(self._group.start_soon, self._wake_workflow, task.id, task.pending_wake)

    async def wake_stranded(self) -> None:
        """A task that cannot be woken holds up no other. It stays stranded until the next heartbeat."""
        failures: list[RPCError] = []

        async def wake_some(batch: list[tuple[str, int]]) -> None:
            while batch:
                task_id, version = batch.pop()
                try:
                    await self.temporal.start_workflow(task_id, wake=True)
                    self._confirmed.append((task_id, version))
                except RPCError as error:
                    failures.append(error)

        await self._clear_confirmed()
        while batch := await self._store.upkeep.stranded():
            size = len(batch)
            failures.clear()
            if self._runners:
                for task_id, _ in batch:
                    self._runners.start(task_id)
            async with anyio.create_task_group() as group:
                for _ in range(_WAKES_AT_ONCE):
                    group.start_soon(wake_some, batch)
            await self._clear_confirmed()
            if len(failures) == size:
                log.warning("%d stranded tasks could not be woken: %s", size, failures[0])
                return

    async def keep_watch(self, task_queue: str) -> None:
        """Recover stranded tasks and set the schedules: now, and again if Temporal loses its database."""
        known = None
        while True:
            pause = _RECHECK_SECONDS
            try:
                if (current := await self.temporal.namespace_id()) != known:
                    await self._store.upkeep.adopt(f"{current}/{task_queue}")
                    await self.wake_stranded()
                    await self.temporal.set_schedules()
                    known = current
            except (RPCError, StoreUnavailable) as error:
                log.warning("could not look for stranded tasks, and will try again: %s", error)
                pause = _RECHECK_SECONDS if known else _RETRY_SECONDS
            await anyio.sleep(pause)

    async def finish(self) -> None:
        with anyio.move_on_after(_LAST_WAKES_SECONDS), suppress(StoreUnavailable):
            while self._unconfirmed:
                await self._answered.wait()
            await self._clear_confirmed()

    async def _wake_workflow(self, task_id: str, version: int) -> None:
        try:
            await self.temporal.start_workflow(task_id, wake=version != _FIRST_VERSION)
        except RPCError as error:
            log.warning("task %s is stored, and the heartbeat will wake its workflow: %s", task_id, error)
            return
        finally:
            self._unconfirmed -= 1
            self._answered.set()
            self._answered = anyio.Event()
        self._confirmed.append((task_id, version))
        if len(self._confirmed) == 1:  # The first waits for more, so that one commit clears them all.
            await anyio.sleep(_CLEAR_SECONDS)
            with suppress(StoreUnavailable):
                await self._clear_confirmed()

    async def _clear_confirmed(self) -> None:
        confirmed, self._confirmed = self._confirmed, []
        await self._store.upkeep.woken(confirmed)


@asynccontextmanager
async def open_dispatcher(
    temporal: Temporal, store: Store, runners: Runners | None = None
) -> AsyncGenerator[Dispatcher]:
    async with owning() as group:
        yield (dispatcher := Dispatcher(temporal, store, runners, group))
        await dispatcher.finish()
