"""A lock that a process holds on its database for as long as it lives, even while it is frozen."""

import fcntl
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from uuid import uuid4

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.engine.interfaces import DBAPIConnection

TAKE_LOCK = "SELECT pg_advisory_lock_shared(hashtextextended(%s, 1))"
# A restart of the server frees every lock, so live processes get some seconds to connect again.
_IS_HELD = text(
    "SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 "
    "AND (classid::bigint << 32 | objid::bigint) = hashtextextended(:id, 1)) "
    "OR clock_timestamp() < pg_postmaster_start_time() + interval '10 s'"
)


class FilePresence:
    """For SQLite: a locked file beside the store."""

    def __init__(self, store: Path) -> None:
        self.id = uuid4().hex
        self._store = store

    @contextmanager
    def held(self) -> Generator[None]:
        path = self._path(self.id)
        path.touch(0o600)
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def held_past_the_pool(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_held(self, connection: Connection, holder: str) -> bool:
        path = self._path(holder)
        try:
            with path.open() as file:
                # Shared, so that two who look at once do not take each other for the holder.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        path.unlink(missing_ok=True)
        return False

    def _path(self, holder: str) -> Path:
        return Path(f"{self._store}-{holder}.lock")


class SessionPresence:
    """For PostgreSQL: a shared advisory lock, which each of the process's connections takes."""

    def __init__(self, engine: Engine) -> None:
        self.id = uuid4().hex
        self._engine = engine
        event.listen(engine, "connect", self._take)

    def held(self) -> AbstractContextManager[None]:
        return nullcontext()

    def held_past_the_pool(self) -> AbstractContextManager[object]:
        """It blocks while it connects."""
        (connection := self._engine.connect()).detach()
        return connection

    def is_held(self, connection: Connection, holder: str) -> bool:
        return connection.execute(_IS_HELD, {"id": holder}).scalar_one()

    def _take(self, connection: DBAPIConnection, _record: object) -> None:
        connection.cursor().execute(TAKE_LOCK, [self.id])
        connection.commit()
