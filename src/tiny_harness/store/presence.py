"""A lock that a process holds on its database for as long as it lives, even while it is frozen."""

from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from uuid import uuid4

import filelock
from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.engine.interfaces import DBAPIConnection

# A restart of the server frees every lock, so live processes get some seconds to connect again.
_IS_HELD = text(
    "SELECT NOT pg_try_advisory_xact_lock(hashtextextended(:id, 1)) "
    "OR clock_timestamp() < pg_postmaster_start_time() + interval '10 s'"
)


class FilePresence:
    """For SQLite: a locked file beside the store."""

    def __init__(self, store: Path) -> None:
        self.id = uuid4().hex
        self._store = store

    @contextmanager
    def held(self) -> Generator[None]:
        with self._lock(self.id) as lock:
            try:
                yield
            finally:
                Path(lock.lock_file).unlink(missing_ok=True)

    def is_held(self, connection: Connection, holder: str) -> bool:
        try:
            with self._lock(holder) as lock:
                Path(lock.lock_file).unlink(missing_ok=True)
        except filelock.Timeout:
            return True
        return False

    def _lock(self, holder: str) -> filelock.BaseFileLock:
        return filelock.FileLock(f"{self._store}-{holder}.lock", mode=0o600, blocking=False)


class SessionPresence:
    """For PostgreSQL: a shared advisory lock, which each of the process's connections takes."""

    def __init__(self, engine: Engine) -> None:
        self.id = uuid4().hex
        event.listen(engine, "connect", self._take)

    def held(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_held(self, connection: Connection, holder: str) -> bool:
        return connection.execute(_IS_HELD, {"id": holder}).scalar_one()

    def _take(self, connection: DBAPIConnection, _record: object) -> None:
        connection.cursor().execute("SELECT pg_advisory_lock_shared(hashtextextended(%s, 1))", [self.id])
        connection.commit()
