"""A pool's one connection that is never in a transaction. It hears of other processes' commits.

It also keeps the agents' locks, as PostgreSQL may end all the other connections of a frozen process. It has
a thread of its own, because it outlives the agent that opened it, and may outlive the event loop.
"""

import asyncio
import selectors
import socket
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, func, select

from tiny_harness.store.presence import SessionLocks

if TYPE_CHECKING:
    import psycopg

_CHANNEL = "tiny_harness"
_RETRY_SECONDS = 1
_CLOSE_SECONDS = 1
_OPTIONS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "tiny-harness listener",
}


class Listener:
    def __init__(self, engine: Engine, locks: SessionLocks) -> None:
        self._locks = locks
        self._loop = asyncio.get_running_loop()
        self._subscribers: list[tuple[str, Callable[[str], None]]] = []
        self._closing = threading.Event()
        self._bell, self._rung = socket.socketpair()
        self._thread = threading.Thread(target=self._run, args=[engine], name="store listener", daemon=True)
        self._thread.start()

    @contextmanager
    def subscribed(self, agent: str, receive: Callable[[str], None]) -> Generator[None]:
        """`receive` is called on the event loop. It misses what is sent while the connection is lost."""
        self._subscribers.append((agent, receive))
        try:
            yield
        finally:
            self._subscribers.remove((agent, receive))

    def notify(self, connection: Connection, agent: str, notice: str) -> None:
        connection.execute(select(func.pg_notify(_CHANNEL, f"{agent} {notice}")))

    def wake(self) -> None:
        """Have it bring its locks up to date."""
        with suppress(BlockingIOError):  # It has not yet answered the earlier calls.
            self._bell.send(b"!", socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._closing.set()
        self._bell.close()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self, engine: Engine) -> None:
        from psycopg import Connection, Error, conninfo

        _, parameters = engine.dialect.create_connect_args(engine.url)
        with self._rung:
            while not self._closing.is_set():
                with suppress(Error):
                    address = conninfo.make_conninfo("", **{**parameters, "context": None, **_OPTIONS})
                    with Connection.connect(address, autocommit=True) as line:
                        self._listen(line)
                self._closing.wait(_RETRY_SECONDS)

    def _listen(self, line: "psycopg.Connection") -> None:
        line.execute(f"LISTEN {_CHANNEL}")
        with selectors.PollSelector() as selector:
            selector.register(line, selectors.EVENT_READ)
            selector.register(self._rung, selectors.EVENT_READ)
            while not self._closing.is_set():
                self._locks.update(line)
                if payloads := [notice.payload for notice in line.notifies(timeout=0)]:
                    with suppress(RuntimeError):  # The loop has closed.
                        self._loop.call_soon_threadsafe(self._deliver, payloads)
                elif any(key.fileobj is self._rung for key, _ in selector.select()):
                    self._rung.recv(4096)

    def _deliver(self, payloads: list[str]) -> None:
        for payload in payloads:
            sender, _, notice = payload.partition(" ")
            for agent, receive in self._subscribers:
                if agent == sender:
                    receive(notice)
