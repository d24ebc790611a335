"""Waking those who wait on a task. A watch holds only a few events, so a slow reader costs nothing."""

import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from sqlalchemy import Connection, select

from tiny_harness.concurrency import racing
from tiny_harness.store.database import Database, StoreUnavailable
from tiny_harness.store.tables import tasks
from tiny_harness.task.events import Event
from tiny_harness.task.states import State
from tiny_harness.task.task import Task

_POLL_SECONDS = 0.2
_BACKSTOP_SECONDS = 1
_RECENT_EVENTS = 16
_PURGED = (sys.maxsize, State.CANCELED)


class Watch:
    """The newest commit of one task that this process knows of.

    What this process committed itself is at hand here, which spares a reader that keeps up any query.
    """

    def __init__(self, task: Task) -> None:
        self.version, self.state = task.version, task.state
        self.task = task
        """As it was last loaded. It is current if its version is the watch's."""
        self.watchers = 0
        self._recent: dict[int, Event] = {}
        self._seq = self._known_version = 0
        self._changed = anyio.Event()
        self.remember(task.version, task.seq, task.new_events)

    @property
    def purged(self) -> bool:
        return self.version == _PURGED[0]

    def events(self, after: int, upto: int | None = None) -> list[Event] | None:
        """Those events, if all of them are at hand."""
        if upto is None and self._known_version < self.version:
            return None
        wanted = range(after + 1, (self._seq if upto is None else upto) + 1)
        return [self._recent[seq] for seq in wanted] if all(seq in self._recent for seq in wanted) else None

    def remember(self, version: int, seq: int, events: Iterable[Event]) -> None:
        self._known_version, self._seq = max(self._known_version, version), max(self._seq, seq)
        self._recent.update((event.seq, event) for event in events)
        while len(self._recent) > _RECENT_EVENTS:
            del self._recent[next(iter(self._recent))]

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def woken(self) -> None:
        await self._changed.wait()

    @asynccontextmanager
    async def while_wanted(
        self, stopping: anyio.Event, *, end_grace: float, stop_grace: float
    ) -> AsyncGenerator[None]:
        async def ended() -> None:
            await self.until(lambda: self.state.terminal)
            await anyio.sleep(end_grace)

        async def stopped() -> None:
            await stopping.wait()
            await anyio.sleep(stop_grace)

        with anyio.move_on_after(self.task.budget.seconds_left):
            async with racing(ended, stopped):
                yield

    def wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()


class Watches:
    """Commits in this process wake a watch directly; those of other processes are polled or listened for."""

    def __init__(self, database: Database, agent: str) -> None:
        self._database = database
        self._agent = agent
        self._watches: dict[str, Watch] = {}
        self._in_use = anyio.Event()

    @contextmanager
    def on(self, task: Task) -> Generator[Watch]:
        if (watch := self._watches.get(task.id)) is None:
            watch = self._watches[task.id] = Watch(task)
        watch.watchers += 1
        self.committed(task)
        self._in_use.set()
        try:
            yield watch
        finally:
            watch.watchers -= 1
            if not watch.watchers:
                del self._watches[task.id]

    def committed(self, task: Task) -> None:
        if (watch := self._watches.get(task.id)) and task.version > watch.task.version:
            watch.task = task
            watch.remember(task.version, task.seq, task.new_events)
            self._advance(task.id, task.version, task.state)

    def appended(self, task_id: str, version: int, text: Event) -> None:
        if watch := self._watches.get(task_id):
            watch.remember(version, text.seq, [text])
            self._advance(task_id, version, State.WORKING)

    def _advance(self, task_id: str, version: int, state: State) -> None:
        watch = self._watches.get(task_id)
        if watch and version > watch.version:
            watch.version, watch.state = version, state
            watch.wake()

    def wake_all(self) -> None:
        for watch in self._watches.values():
            watch.wake()

    def announce(self, connection: Connection, task_id: str, version: int, state: State) -> None:
        """Tell other processes, when the transaction commits."""
        self._database.notify(connection, self._agent, f"{task_id} {version} {state}")

    async def run(self) -> None:
        with self._database.listening(self._agent, self._notified):
            while True:
                if not self._watches:
                    self._in_use = anyio.Event()
                    await self._in_use.wait()
                await anyio.sleep(_POLL_SECONDS if self._database.is_sqlite else _BACKSTOP_SECONDS)
                with suppress(StoreUnavailable):
                    await self._poll(list(self._watches))

    async def _poll(self, ids: list[str]) -> None:
        if not ids:
            return
        query = select(tasks.c.task, tasks.c.version, tasks.c.state).where(
            tasks.c.agent == self._agent, tasks.c.task.in_(ids)
        )
        rows = await self._database.read(lambda connection: connection.execute(query).all())
        heads = {row.task: (row.version, State(row.state)) for row in rows}
        for task_id in ids:
            self._advance(task_id, *heads.get(task_id, _PURGED))

    def _notified(self, notice: str) -> None:
        task_id, version, state = notice.split()
        self._advance(task_id, int(version), State(state))
