"""Streamed text. It is only appended to the event log, and one commit takes the text of all streams."""

from collections.abc import AsyncGenerator, Collection
from contextlib import asynccontextmanager

import anyio
from sqlalchemy import Connection, bindparam, select

from tiny_harness import pace
from tiny_harness.store import rows
from tiny_harness.store.database import Database, StoreUnavailable
from tiny_harness.store.statement import Statement
from tiny_harness.store.tables import tasks
from tiny_harness.store.watch import Watches
from tiny_harness.task.events import TextStreamed
from tiny_harness.task.states import State
from tiny_harness.task.task import Task

_HEADS = (
    select(tasks.c.task, tasks.c.state, tasks.c.attempt, tasks.c.version, tasks.c.seq, tasks.c.text_from)
    .where(tasks.c.agent == bindparam("of"), tasks.c.task.in_(bindparam("keys", expanding=True)))
    .order_by(tasks.c.task)  # So that two processes never take these row locks in opposite orders.
    .with_for_update()
)
_SAVE_HEADS = Statement[None](
    "UPDATE harness_tasks SET version = :version, seq = :seq, text_from = :text_from "
    "WHERE agent = :agent AND task = :task"
)


class TextStream:
    """The text of one model call."""

    def __init__(self, log: "TextLog", task: Task) -> None:
        self.task_id, self.attempt = task.id, task.attempt
        self.stored: list[str] = []
        self.unsent: list[str] = []
        self.commit: anyio.Event | None = None
        """Of the last batch that had some of its text."""
        self.scope = anyio.CancelScope()
        self._log = log

    def write(self, text: str) -> None:
        if text:
            self.unsent.append(text)
            self._log.schedule(self)


class TextLog:
    def __init__(self, database: Database, agent: str, watches: Watches) -> None:
        self._database, self._agent, self._watches = database, agent, watches
        self._open: set[TextStream] = set()
        self._first: set[TextStream] = set()
        self._later: set[TextStream] = set()
        self._news = anyio.Event()

    @asynccontextmanager
    async def stream(self, task: Task) -> AsyncGenerator[TextStream]:
        """Cuts the body short if the attempt is overtaken. After it, nothing more is stored."""
        self._open.add(stream := TextStream(self, task))
        try:
            with stream.scope, pace.streaming():
                yield stream
        finally:
            for streams in (self._open, self._first, self._later):
                streams.discard(stream)
            if stream.commit and not stream.commit.is_set():
                with anyio.CancelScope(shield=True):
                    await stream.commit.wait()

    def schedule(self, stream: TextStream) -> None:
        """A stream's first text is stored at once, and the rest with the next batch."""
        if stream in self._open:
            if not (stream.commit and self._later):
                self._news.set()
            (self._later if stream.commit else self._first).add(stream)

    async def run(self) -> None:
        next_batch = 0.0
        while True:
            if not self._first:
                with anyio.move_on_at(next_batch if self._later else None):
                    await self._news.wait()
            self._news = anyio.Event()
            streams, self._first = self._first, set()
            if (now := anyio.current_time()) >= next_batch:
                streams, self._later = streams | self._later, set()
                next_batch = now + pace.batch_seconds()
            if streams:
                await self._commit(streams)

    async def _commit(self, streams: Collection[TextStream]) -> None:
        done, texts = anyio.Event(), {stream: "".join(stream.unsent) for stream in streams}
        for stream in streams:
            stream.commit, stream.unsent = done, []
        try:
            written = await self._database.write(None, lambda connection: self._append(connection, texts))
        except StoreUnavailable:
            # The commit may have happened all the same, so the next one replaces the whole text.
            for stream, text in texts.items():
                stream.stored, stream.unsent = [], [*stream.stored, text, *stream.unsent]
                self.schedule(stream)
        else:
            for stream, text in texts.items():
                if stream in written:
                    stream.stored.append(text)
                    self._watches.appended(stream.task_id, *written[stream])
                else:
                    stream.scope.cancel()
        finally:
            done.set()

    def _append(
        self, connection: Connection, texts: dict[TextStream, str]
    ) -> dict[TextStream, tuple[int, TextStreamed]]:
        """The new version and event of each stream whose attempt is still its task's newest."""
        where = {"of": self._agent, "keys": [stream.task_id for stream in texts]}
        heads = {row.task: row for row in connection.execute(_HEADS, where).all()}
        written: dict[TextStream, tuple[int, TextStreamed]] = {}
        tasks_now: list[dict[str, object]] = []
        new_events: list[dict[str, object]] = []
        for stream, text in texts.items():
            head = heads.get(stream.task_id)
            if head and head.attempt == stream.attempt and head.state == State.WORKING:
                event = TextStreamed(head.seq + 1, text, append=bool(stream.stored))
                self._watches.announce(connection, head.task, head.version + 1, State.WORKING)
                written[stream] = head.version + 1, event
                counters = {"version": head.version + 1, "seq": event.seq}
                text_from = head.text_from if event.append else event.seq
                key = {"agent": self._agent, "task": head.task}
                tasks_now.append({**key, **counters, "text_from": text_from})
                new_events.append(key | rows.event_row(event))
        _SAVE_HEADS.run(connection, tasks_now)
        rows.ADD_EVENTS.run(connection, new_events)
        return written
