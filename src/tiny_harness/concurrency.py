"""The shapes of concurrency that anyio lacks: a race, fair slots, and threads for a user's functions."""

import inspect
import math
import threading
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from tiny_harness.errors import root_cause

Job = Callable[[], Awaitable[object]]


@asynccontextmanager
async def owning() -> AsyncGenerator[TaskGroup]:
    """A task group whose tasks end with the body. An error comes out bare, not in a group."""
    try:
        async with anyio.create_task_group() as group:
            yield group
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        error = root_cause(errors)
        raise error from error.__cause__


@asynccontextmanager
async def racing(*jobs: Job) -> AsyncGenerator[None]:
    """Run `jobs` beside the body until the body or any job ends."""

    async def run(job: Job) -> None:
        await job()
        group.cancel_scope.cancel()

    async with owning() as group:
        for job in jobs:
            group.start_soon(run, job)
        yield


class FairSlots:
    """Slots of which nobody can take all: one may take a slot only while holding fewer than are free.

    So one user gets half of them at most, a second half of the rest, and a newcomer need not wait.
    """

    def __init__(self, total: int) -> None:
        self._free = total
        self._held = Counter[str]()
        self._queues: dict[str, deque[anyio.Event]] = {}

    def has_room(self, user: str) -> bool:
        return self._held[user] < self._free

    @asynccontextmanager
    async def one_for(self, user: str) -> AsyncGenerator[None]:
        granted = anyio.Event()
        self._queues.setdefault(user, deque()).append(granted)
        self._grant()
        try:
            if not granted.is_set():
                await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._free += 1
                self._held[user] -= 1
                if not self._held[user]:
                    del self._held[user]
                self._grant()
            else:
                self._dequeue(user, granted)

    def _grant(self) -> None:
        while self._free and self._queues:
            if not self.has_room(user := min(self._queues, key=self._held.__getitem__)):
                return
            self._free -= 1
            self._held[user] += 1
            (granted := self._queues[user][0]).set()
            self._dequeue(user, granted)

    def _dequeue(self, user: str, ticket: anyio.Event) -> None:
        self._queues[user].remove(ticket)
        if not self._queues[user]:
            del self._queues[user]


class OutOfTime(Exception):
    """Not a TimeoutError, which the function itself may raise."""


class Threads:
    """Runs a user's functions, sync or async. Its threads are its own, so stuck ones starve no other."""

    def __init__(self, count: int, seconds: float) -> None:
        self.seconds = seconds
        self._turns = anyio.Semaphore(count, fast_acquire=True)
        self._unlimited = anyio.CapacityLimiter(math.inf)
        self._lock = threading.Lock()
        self._when_idle: list[Callable[[], None]] = []
        self.running = 0
        """With those that were given up on."""

    async def run(self, function: Callable[[], object]) -> object:
        """Raises OutOfTime. The time counts from when the function has a thread."""
        is_async = inspect.iscoroutinefunction(function)
        async with nullcontext() if is_async else self._turns:
            with anyio.move_on_after(self.seconds):
                if is_async:
                    result = function()
                else:
                    result = await run_sync(
                        self._counted, function, abandon_on_cancel=True, limiter=self._unlimited
                    )
                return await result if inspect.isawaitable(result) else result
        raise OutOfTime(f"No answer within {self.seconds:g} s.")

    def when_idle(self, callback: Callable[[], None]) -> None:
        """It is called at once, or by the last thread to end."""
        with self._lock:
            if self.running:
                self._when_idle.append(callback)
                return
        callback()

    def _counted(self, function: Callable[[], object]) -> object:
        with self._lock:
            self.running += 1
        try:
            return function()
        finally:
            with self._lock:
                self.running -= 1
                while self._when_idle and not self.running:
                    self._when_idle.pop()()
