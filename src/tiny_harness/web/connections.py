"""A cap on our server's connections. Hypercorn has none, so it is given a socket that counts them."""

import errno
import resource
import socket
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress

from starlette.types import Scope

from tiny_harness.web.limits import Refusal, Warnings

MAX_CONNECTIONS = 4096
IDLE_SECONDS = 1
"""A connection with no request for this long gives way to a new one, when there is no other room."""
_FILES_PER_CONNECTION = 2  # Models, peers and the store need descriptors too.

Address = tuple[str, int]


def allow_enough_files() -> None:
    """For whoever owns the process. The usual soft limit of 1,024 open files would lower the cap."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS * _FILES_PER_CONNECTION
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))


class Connection(socket.socket):
    def __init__(
        self, accepted: socket.socket, forget: Callable[["Connection"], bool], address: Address
    ) -> None:
        super().__init__(fileno=accepted.detach())
        self._forget, self.address = forget, address
        self.requests = 0
        self.used_at = time.monotonic()
        self.owes_answer = False

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        if data := super().recv(size, flags):
            self.owes_answer = True
        elif not self.owes_answer:
            # Hypercorn keeps a connection that the client has closed open until the keep-alive runs out.
            # An error makes the event loop close it now.
            raise ConnectionResetError
        return data

    def hang_up(self) -> None:
        """Hypercorn's own close waits for the client to read what is left. This makes that wait fail."""
        self.owes_answer = False
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)
        self._forget(self)

    def close(self) -> None:
        super().close()
        self._forget(self)


class CappedSocket(socket.socket):
    """Stands in for a listening socket. Closing it closes that one too."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.dup().detach())
        self._listener = listener
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._cap = min(MAX_CONNECTIONS, files // _FILES_PER_CONNECTION)
        self._connections: dict[Address, Connection] = {}
        """The least recently used first."""
        self._warnings = Warnings()

    def accept(self) -> tuple[socket.socket, Address]:
        sock, address = super().accept()
        if len(self._connections) >= self._cap and not self._make_room():
            self._refuse(sock)
            raise ConnectionAbortedError(errno.ECONNABORTED, "refused")  # The event loop skips these.
        self._connections[address[:2]] = connection = Connection(sock, self._forget, address[:2])
        return connection, address

    def listen(self, backlog: int = 0, /) -> None:
        """It listens already. The event loop would shorten its queue to what it accepts in one turn."""

    def close(self) -> None:
        super().close()
        self._listener.close()

    @contextmanager
    def serving(self, scope: Scope) -> Generator[Connection | None]:
        """The request's connection, which is not idle meanwhile. None if it has just had to give way."""
        if (connection := self._connections.get(scope["client"])) is None:
            yield None
            return
        connection.requests += 1
        try:
            yield connection
        finally:
            connection.requests -= 1
            connection.used_at, connection.owes_answer = time.monotonic(), False
            if self._forget(connection):
                self._connections[connection.address] = connection

    def _forget(self, connection: Connection) -> bool:
        if is_known := self._connections.get(connection.address) is connection:
            del self._connections[connection.address]
        return is_known

    def _make_room(self) -> bool:
        idlest = next((each for each in self._connections.values() if not each.requests), None)
        if idlest and idlest.used_at < time.monotonic() - IDLE_SECONDS:
            idlest.hang_up()
        return len(self._connections) < self._cap

    def _refuse(self, sock: socket.socket) -> None:
        message = f"The service is at its limit of {self._cap} connections. Try again."
        self._warnings.warn("new connections", message)
        body = Refusal(503, message).response.body
        head = (
            "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with sock, suppress(OSError):
            sock.setblocking(False)
            sock.send(head.encode() + body)
            sock.recv(64 * 1024)  # Closing with the request unread would reset the connection.
