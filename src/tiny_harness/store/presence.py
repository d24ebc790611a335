"""A lock that a running agent holds on its database, even while its process is frozen."""

import fcntl
import threading
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, text

if TYPE_CHECKING:
    import psycopg

_TAKE = "SELECT pg_advisory_lock_shared(hashtextextended(name, 1)) FROM unnest(%s::text[]) AS name"
_FREE = "SELECT pg_advisory_unlock_shared(hashtextextended(name, 1)) FROM unnest(%s::text[]) AS name"
_LEFT = " left"
# A restart of the server frees every lock, so live processes get some seconds to connect again. The same
# holds after the crash of one of its processes, which shows only in that the statistics were reset.
_IS_HELD = text(
    "SELECT (hashtextextended(:id, 1) = ANY(keys) "
    "OR clock_timestamp() < interval '10 s' + "
    "greatest(pg_postmaster_start_time(), (SELECT stats_reset FROM pg_stat_bgwriter))) "
    "AND hashtextextended(:left, 1) <> ALL(keys) "
    "FROM (SELECT ARRAY(SELECT classid::bigint << 32 | objid::bigint FROM pg_locks "
    "WHERE locktype = 'advisory' AND objsubid = 1) AS keys OFFSET 0) AS locks"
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

    def __init__(self, hold: Callable[[str], AbstractContextManager[None]]) -> None:
        self.id = uuid4().hex
        self._hold = hold

    def held(self) -> AbstractContextManager[None]:
        return self._hold(self.id)

    def is_held(self, connection: Connection, holder: str) -> bool:
        return connection.execute(_IS_HELD, {"id": holder, "left": holder + _LEFT}).scalar_one()


class SessionLocks:
    """The locks of all the agents that share some connections. Any thread may use it.

    Each connection takes them all, so an agent is alive while its process has any connection. One that is
    idle, or stuck in a sibling's query, cannot free the lock of an agent that stops. Until it has, the other
    connections hold a second lock, which says that the agent has left.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._present = Counter[str]()
        self._held: WeakKeyDictionary[psycopg.Connection, set[str]] = WeakKeyDictionary()

    def add(self, holder: str) -> None:
        with self._mutex:
            self._present[holder] += 1

    def remove(self, holder: str) -> None:
        """It has left once it is removed as often as it was added."""
        with self._mutex:
            self._present -= Counter([holder])

    def update(self, connection: "psycopg.Connection") -> None:
        """Take and free what has changed since this connection's last use. Close it if this raises."""
        with self._mutex:
            held, present = self._held.get(connection, set[str]()), set(self._present)
            others = (each for other, each in self._held.items() if not (other is connection or other.closed))
            lingering = set[str]().union(*others) - present
            wanted = present | {name + _LEFT for name in lingering if not name.endswith(_LEFT)}
            if wanted == held:
                return
            self._held[connection] = held | wanted
        connection.execute(_TAKE, [list(wanted - held)])
        connection.execute(_FREE, [list(held - wanted)])
        connection.commit()
        with self._mutex:
            self._held[connection] = wanted
