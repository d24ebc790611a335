"""Hypercorn as a child of a task group: it serves a socket that we bound, and stops when cancelled."""

import errno
import os
import socket

import anyio
from anyio.abc import TaskStatus
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.run import worker_serve  # pyright: ignore[reportUnknownVariableType]
from hypercorn.config import Config, Sockets
from hypercorn.logging import Logger
from starlette.types import ASGIApp, Receive, Scope, Send

from tiny_harness.config.addresses import is_loopback, split_bind
from tiny_harness.errors import HarnessError
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.connections import CappedSocket
from tiny_harness.web.transfer import serve_timed

# Connections wait here while the agents start, and in a burst. The kernel caps it at its own limit.
BACKLOG = 4096
# Longer than clients (httpx: 5 s) and proxies (60 s) keep an idle connection, so that they close it
# first and never send a request into one that we are closing.
KEEP_ALIVE_SECONDS = 75
GRACE_SECONDS = 3
_ACCEPTS_PER_TURN = 64  # Of the event loop, which taking a whole burst at once would stall.

_log = get_logger(__name__)


def listen(bind: str) -> socket.socket:
    """A socket that listens at "host:port". Port 0 picks a free one. The caller closes it."""
    host, port = split_bind(bind)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (socket.getaddrinfo(host, port, family)[0][4][0], port), family=family, backlog=BACKLOG
        )
    except socket.gaierror:
        cause = f"the host {host} is unknown"
    except OSError as error:
        cause = (
            "the port is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0).lower()
        )
    raise HarnessError(
        f"Cannot listen on {bind}: {cause}. Choose another address with --bind or [server] bind."
    )


def address_of(sock: socket.socket) -> str:
    """The "host:port" that a socket is bound to."""
    host, port = sock.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def warn_if_exposed(sock: socket.socket) -> None:
    """For a server without a participant resolver, which believes what a caller says about itself."""
    if not is_loopback(sock.getsockname()[0]):
        _log.warning(
            "listening on %s without a participant resolver: whoever reaches it can name any participant in "
            "X-Participant-Id. Put a gateway in front that sets the header, or use a resolver.",
            address_of(sock),
        )


async def serve_http(
    app: ASGIApp, sock: socket.socket, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
) -> None:
    """Serve until cancelled, then give open requests a few seconds to end, and close the socket."""
    listening, stopping, stopped = anyio.Event(), anyio.Event(), anyio.Event()
    requests: set[anyio.CancelScope] = set()
    # Accepted connections inherit this. Without it every small response waits 40 ms for an ACK.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def cancellable_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
            return
        with anyio.CancelScope() as request, capped.serving(scope) as connection:
            requests.add(request)
            try:
                is_unfinished = await serve_timed(app, scope, receive, send)
                if is_unfinished and connection and scope["http_version"] != "2":  # That has other streams.
                    connection.hang_up()
            finally:
                requests.discard(request)

    async def until_stopping() -> None:
        listening.set()  # Hypercorn first calls its shutdown trigger once it accepts connections.
        await stopping.wait()

    async def run_hypercorn() -> None:
        try:
            with hypercorn_scope:
                await worker_serve(
                    ASGIWrapper(cancellable_app),  # pyright: ignore[reportArgumentType]
                    _config(),
                    sockets=Sockets([], [capped], []),
                    shutdown_trigger=until_stopping,
                )
        finally:
            stopped.set()

    hypercorn_scope = anyio.CancelScope(shield=True)  # Hypercorn's clean-up breaks under cancellation.
    with CappedSocket(sock) as capped:
        async with anyio.create_task_group() as group:
            group.start_soon(run_hypercorn)
            try:
                await listening.wait()
                task_status.started()
                await anyio.sleep_forever()
            finally:
                stopping.set()
                with anyio.move_on_after(GRACE_SECONDS, shield=True):
                    await stopped.wait()
                # From Python 3.12 on, Hypercorn's own graceful timeout never fires while a request is open.
                for request in requests:
                    request.cancel()
                hypercorn_scope.deadline = anyio.current_time() + GRACE_SECONDS


class _QuietLogger(Logger):
    async def info(self, message: str, *args: object, **kwargs: object) -> None:
        """Hypercorn's only notice is "Running on ...", which whoever owns the process says better."""


def _config() -> Config:
    config = Config()
    config.logger_class = _QuietLogger
    config.backlog = _ACCEPTS_PER_TURN
    config.keep_alive_timeout = KEEP_ALIVE_SECONDS
    config.keep_alive_max_requests = 2**31  # At this limit HTTP/2 drops a connection's open streams.
    config.graceful_timeout = GRACE_SECONDS + 1
    config.include_server_header = False
    config.errorlog = _log  # The default is a handler of its own, which redacts nothing.
    return config
