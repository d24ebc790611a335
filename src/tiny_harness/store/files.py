"""The bytes of files. They are written in pieces, ahead of the commit that gives a task the file.

One piece at a time leaves the database free for everyone else's writes in between.
"""

import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

import anyio
from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, delete, or_, select, tuple_

from tiny_harness.store.database import Database
from tiny_harness.store.statement import insert_into
from tiny_harness.store.tables import file_pieces, files, micros, tasks
from tiny_harness.task.files import Attachment
from tiny_harness.task.task import Task

PIECE_BYTES = 512 * 1024
_PIECES_DELETED_AT_ONCE = 4
_UNCLAIMED_SECONDS = 3600

_ATTACHMENT = TypeAdapter(Attachment)
_COLUMNS = "agent, task, file, conversation, first_call, stored_at, body"
_BEGIN = insert_into(
    "harness_files", _COLUMNS, "ON CONFLICT (agent, task, file) DO UPDATE SET stored_at = excluded.stored_at"
)
_ATTACH = insert_into(
    "harness_files",
    _COLUMNS,
    "ON CONFLICT (agent, task, file) DO UPDATE SET conversation = excluded.conversation, "
    "first_call = excluded.first_call WHERE harness_files.conversation IS NULL",
)
_ADD_PIECE = insert_into("harness_file_pieces", "agent, task, file, number, data", "ON CONFLICT DO NOTHING")


class UnknownFile(Exception):
    """The task has no such file, or it has been deleted."""


@dataclass(frozen=True)
class StoredFile:
    task_id: str
    file: Attachment


def attach(connection: Connection, task: Task) -> None:
    """In the task's own transaction."""
    claimed = {"conversation": task.conversation.key, "first_call": task.call_count}
    _ATTACH.run(connection, [_row(task.agent, task.id, file) | claimed for file in task.new_files])


class Files:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent
        self._turn = anyio.Lock()

    async def put(self, task_id: str, new: Sequence[Attachment]) -> tuple[Attachment, ...]:
        """Store the bytes of those that have some, and return all without their bytes."""
        for file in new:
            if file.data is not None:
                for start in range(0, file.size or 1, PIECE_BYTES):
                    await self._put_piece(task_id, file, start, file.data[start : start + PIECE_BYTES])
        return tuple(replace(file, data=None) for file in new)

    async def of_conversation(self, task: Task, call: int) -> list[StoredFile]:
        """Those that this call of the task may name, the newest first. None of them came after the call."""
        query = (
            select(files.c.task, files.c.body)
            .join(tasks, (tasks.c.agent == files.c.agent) & (tasks.c.task == files.c.task))
            .where(files.c.agent == self._agent, files.c.conversation == task.conversation.key)
            .where(or_(tasks.c.user_id == task.user_id, tasks.c.user_id == tasks.c.reporter))
            .where(tasks.c.created_at <= micros(task.created_at))
            .where(or_(files.c.task != task.id, files.c.first_call <= call))
            .order_by(files.c.stored_at.desc())
        )
        rows = await self._database.read(lambda connection: connection.execute(query).all())
        return [StoredFile(row.task, _ATTACHMENT.validate_json(row.body)) for row in rows]

    async def find(self, task_id: str, file_id: str) -> StoredFile:
        query = select(files.c.body).filter_by(agent=self._agent, task=task_id, file=file_id)
        query = query.where(files.c.conversation.is_not(None))
        if (body := await self._database.read(lambda connection: connection.scalar(query))) is None:
            raise UnknownFile
        return StoredFile(task_id, _ATTACHMENT.validate_json(body))

    async def pieces(self, stored: StoredFile) -> AsyncGenerator[bytes]:
        """Raises UnknownFile if it is deleted meanwhile."""
        of_file = select(file_pieces.c.data).filter_by(
            agent=self._agent, task=stored.task_id, file=stored.file.id
        )
        number, left = 0, stored.file.size
        while left:
            query = of_file.filter_by(number=number)
            if not (piece := await self._database.read(lambda db, query=query: db.scalar(query))):
                raise UnknownFile
            yield piece
            number, left = number + 1, left - len(piece)

    async def read(self, stored: StoredFile) -> bytes:
        return b"".join([piece async for piece in self.pieces(stored)])

    async def delete_of(self, task_id: str) -> None:
        await self._delete(files.c.task == task_id)

    async def delete_unclaimed(self) -> None:
        """What a crash, a refusal or a repeated message has left behind."""
        cutoff = micros(time.time() - _UNCLAIMED_SECONDS)
        await self._delete(files.c.conversation.is_(None) & (files.c.stored_at < cutoff))

    async def _put_piece(self, task_id: str, file: Attachment, start: int, data: bytes) -> None:
        row = _row(self._agent, task_id, file)

        def put(connection: Connection) -> None:
            _BEGIN.run(connection, [row])
            _ADD_PIECE.run(connection, [row | {"number": start // PIECE_BYTES, "data": data}])

        async with self._turn:
            await self._database.write(None, put)

    async def _delete(self, which: ColumnElement[bool]) -> None:
        chosen = select(files.c.task, files.c.file).where(files.c.agent == self._agent, which)
        key = (file_pieces.c.task, file_pieces.c.file, file_pieces.c.number)
        ours = file_pieces.c.agent == self._agent
        batch = select(*key).where(ours, tuple_(*key[:2]).in_(chosen)).limit(_PIECES_DELETED_AT_ONCE)

        def delete_some(connection: Connection) -> None:
            if found := connection.execute(batch).all():
                connection.execute(delete(file_pieces).where(ours, tuple_(*key).in_(found)))
            else:
                connection.execute(delete(files).where(files.c.agent == self._agent, which))

        while await self._database.read(lambda connection: connection.execute(chosen.limit(1)).first()):
            async with self._turn:
                await self._database.write(None, delete_some)


def _row(agent: str, task_id: str, file: Attachment) -> dict[str, object]:
    return {
        "agent": agent,
        "task": task_id,
        "file": file.id,
        "conversation": None,
        "first_call": 0,
        "stored_at": micros(time.time()),
        "body": _ATTACHMENT.dump_json(file).decode(),
    }
