"""What a caller may see of an agent's tasks, whatever protocol it speaks.

Isolation is enforced here, once: a task that is somebody else's raises UnknownTask, as a missing one does.
"""

from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

import anyio

from tiny_harness.config import Settings
from tiny_harness.config.values import is_valid_id
from tiny_harness.store.files import UnknownFile
from tiny_harness.store.queries import Filter, Listing
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store
from tiny_harness.store.watch import Watch
from tiny_harness.task.events import FileAdded, Status, StatusChanged, TextStreamed, Update
from tiny_harness.task.files import Attachment
from tiny_harness.task.people import Participant, is_among
from tiny_harness.task.privacy import plain_event, plain_snapshot, sees_details
from tiny_harness.task.snapshot import MAX_WEIGHT, Snapshot
from tiny_harness.task.task import ANONYMOUS, Task
from tiny_harness.telemetry.metrics import open_stream


class TaskReader:
    """`participant` is who calls, or None. `history` is the most messages to show, or None for any number."""

    def __init__(self, settings: Settings, url: str, store: Store, stopping: anyio.Event) -> None:
        self._settings, self.url, self._store, self._stopping = settings, url, store, stopping

    async def get(self, participant: Participant | None, task_id: str) -> Task:
        return await self._store.get(task_id, self._reporter_unless_operator(participant, task_id))

    async def file(
        self, participant: Participant | None, task_id: str, file_id: str
    ) -> tuple[Attachment, AsyncGenerator[bytes]]:
        """A file that the caller sent, or an artifact, with its bytes. Raises UnknownTask or UnknownFile."""
        task = await self._store.get(
            task_id, self._reporter_unless_operator(participant, task_id), all_calls=False
        )
        if not is_valid_id(file_id):
            raise UnknownFile
        stored = await self._store.files.find(task.id, file_id)
        if stored.file.url or (stored.file.is_private and all(each.id != file_id for each in task.artifacts)):
            raise UnknownFile
        return stored.file, self._store.files.pieces(stored)

    async def listing(
        self,
        participant: Participant | None,
        only: Filter,
        size: int,
        before: tuple[int, str] | None,
        *,
        history: int | None,
    ) -> Listing:
        """Their own tasks. Anonymous callers cannot be told apart, so they list none."""
        if not (participant and is_valid_id(only.context_id or "")):
            return Listing([], 0)
        page = await self._store.queries.listing(
            replace(only, reporter=participant.id), size, before, history
        )
        return replace(page, snapshots=[self._shown(participant, snapshot) for snapshot in page.snapshots])

    async def snapshot(self, participant: Participant | None, task: Task, *, history: int | None) -> Snapshot:
        return self._shown(participant, await self._store.queries.snapshot(task, history, MAX_WEIGHT))

    async def outcome(
        self,
        participant: Participant | None,
        task: Task,
        *,
        wait: bool,
        history: int | None,
        leaves_waits: bool,
    ) -> Snapshot:
        """The task now or, with `wait`, once it has ended or waits for a person, or the agent stops.

        With `leaves_waits`, it also returns once the task begins a long sleep or wait for a callback.
        """

        def is_at_rest() -> bool:
            waiting = watch.task.status.waiting if leaves_waits else None
            return watch.state.settled or self._stopping.is_set() or bool(waiting and waiting.is_long)

        with self._store.watches.on(task) as watch:
            if wait:
                await watch.until(is_at_rest)
                is_current = (
                    watch.task.version == watch.version and len(watch.task.calls) == watch.task.call_count
                )
                task = watch.task if is_current else await self._store.get(task.id)
            return await self._snapshot_from_watch(participant, task, watch, history)

    async def follow(
        self,
        participant: Participant | None,
        task: Task,
        until: Callable[[Status], bool],
        *,
        history: int | None,
    ) -> AsyncGenerator[Snapshot | Update]:
        """The task as it stands, and then each later event until a status meets `until`."""
        seq, status, has_details = task.seq, task.status, sees_details(self._settings.server, participant)
        with self._store.watches.on(task) as watch, open_stream(task.agent):
            yield await self._snapshot_from_watch(participant, task, watch, history)
            while not (until(status) or watch.purged or self._stopping.is_set()):
                version = watch.version
                if (events := watch.events(after=seq)) is None:
                    events = await self._store.queries.events(task.id, after=seq)
                if not events:
                    await watch.until(lambda seen=version: watch.version > seen or self._stopping.is_set())
                for event in events:
                    seq = event.seq
                    if isinstance(event, TextStreamed | FileAdded):
                        yield event
                    elif isinstance(event, StatusChanged):
                        yield event if has_details else plain_event(event, task.agent)
                        if until(status := event.status):
                            return

    async def _snapshot_from_watch(
        self, participant: Participant | None, task: Task, watch: Watch, history: int | None
    ) -> Snapshot:
        """This saves a query if the watch has all the task's events in memory."""
        if events := watch.events(after=0, upto=task.seq):
            return self._shown(participant, Snapshot.of(task, reversed(events), events, history, MAX_WEIGHT))
        return await self.snapshot(participant, task, history=history)

    def _shown(self, participant: Participant | None, snapshot: Snapshot) -> Snapshot:
        snapshot = snapshot._replace(url=self.url)
        return snapshot if sees_details(self._settings.server, participant) else plain_snapshot(snapshot)

    def _reporter_unless_operator(self, participant: Participant | None, task_id: str) -> str | None:
        """Like `_reporter`, but None for an operator, who may read and cancel anybody's task."""
        reporter = self._reporter(participant, task_id)
        return None if participant and is_among(participant, self._settings.server.operators) else reporter

    def _reporter(self, participant: Participant | None, task_id: str) -> str:
        """Whose task `task_id` must be, for this caller to reach it."""
        if not is_valid_id(task_id) or not (participant or self._settings.server.allow_anonymous):
            raise UnknownTask
        return participant.id if participant else ANONYMOUS
