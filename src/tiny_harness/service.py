"""One agent on a port of its own, for programs that have no web app to mount it on."""

import socket
from collections.abc import AsyncGenerator, Sequence
from contextlib import asynccontextmanager
from typing import TextIO
from urllib.parse import unquote, urlsplit

from starlette.applications import Starlette
from starlette.routing import Mount

from tiny_harness.agent.commands import Command
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.concurrency import racing
from tiny_harness.config import Settings
from tiny_harness.durable.connection import Client
from tiny_harness.harness import Harness
from tiny_harness.process import StopSignals, run_process
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.observe import observe
from tiny_harness.web.health import health_routes
from tiny_harness.web.server import address_of, listen, serve_http, warn_if_exposed

__all__ = ["Harness", "RunningHarness", "observe", "running_harness", "serve"]

_log = get_logger(__name__)


class RunningHarness:
    """An agent that answers at `base_url`."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self.base_url: str = harness.url
        self.client: Client = harness.client
        self.settings: Settings = harness.settings

    async def wait(self) -> None:
        """Wait until the agent stops. Raises HarnessError if its worker or the embedded server fails."""
        await self._harness.wait()


@asynccontextmanager
async def running_harness(
    settings: Settings,
    *,
    with_worker: bool = True,
    log_stream: TextIO | None = None,
    plugins: Sequence[Plugin] = (),
    commands: Sequence[Command] = (),
    builtin_commands: bool = True,
) -> AsyncGenerator[RunningHarness]:
    """Serve one agent at `[server] bind` while the block runs. Logging and signals stay the caller's."""
    with listen(settings.server.bind) as sock:
        harness = Harness(
            settings.replace({"server": {"bind": address_of(sock)}}),
            with_worker=with_worker or settings.embedded,  # No other process can use our embedded server.
            log_stream=log_stream,
            plugins=plugins,
            commands=commands,
            builtin_commands=builtin_commands,
        )
        async with harness, _serving(harness, sock):
            warn_if_exposed(sock)
            yield RunningHarness(harness)


async def serve(settings: Settings, *, with_worker: bool = False) -> int:
    """Own the process: set up logging, serve one agent until SIGTERM or Ctrl-C, and return the exit code."""
    signals = StopSignals()

    async def service() -> int:
        with signals.until_stop:
            async with running_harness(settings, with_worker=with_worker) as running:
                slash = "/" if urlsplit(running.base_url).path else ""  # Some clients need it after a path.
                _log.info("ready at %s%s", running.base_url, slash)
                await running.wait()
        return 0

    return await run_process(settings, signals, service)


@asynccontextmanager
async def _serving(harness: Harness, sock: socket.socket) -> AsyncGenerator[None]:
    health = health_routes(lambda: {harness.settings.agent.id: harness.check_health})
    # A proxy may pass the path of the public URL on, or strip it.
    paths = dict.fromkeys([unquote(urlsplit(harness.url).path), ""])
    agent = harness.asgi_app()
    app = Starlette(routes=[*health, *(Mount(path, agent) for path in paths)])
    async with racing(lambda: serve_http(app, sock)):  # Callers who come early wait in the backlog.
        try:
            yield
        finally:
            harness.begin_stop()  # Ends the open streams, which the HTTP server would wait for.
