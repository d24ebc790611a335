"""Temporal's own development server, as a watched child process that owns one database."""

import os
import socket
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import anyio

from tiny_harness.config.service import EmbeddedSettings
from tiny_harness.durable.binary import temporal_binary, temporal_variables
from tiny_harness.durable.processes import Program, locked, tethered
from tiny_harness.errors import HarnessError
from tiny_harness.private_folder import make_private_folder

_HOST = "127.0.0.1"
_START_SECONDS = 120
# Long enough for an operator's command to finish looking at the lock.
_LOCK_SECONDS = 1
# Together these halve the time of a task and double the throughput. FULL keeps a commit through a power cut.
_TUNING = (
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000",
)
# The server also opens an HTTP API, which a web page could reach by pointing its own name at this machine.
_NO_FOREIGN_HOSTS = f'--dynamic-config-value=frontend.httpAllowedHosts=["{_HOST}"]'
_PRAGMAS = ("--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL")


@dataclass(frozen=True)
class EmbeddedServer:
    address: str
    settings: EmbeddedSettings
    _child: Program

    async def watch(self) -> NoReturn:
        """Raises when the server exits. A worker would not notice: it retries for ever."""
        await self._child.exited.wait()
        raise HarnessError(f"The embedded Temporal server {self._child.ending}.")


@asynccontextmanager
async def embedded_server(settings: EmbeddedSettings, database: Path) -> AsyncGenerator[EmbeddedServer]:
    """Returns once the server listens. It may be left from another task than the one that entered it."""
    async with AsyncExitStack() as stack:
        try:
            server = await _start(stack, settings, database)
        except OSError as error:
            raise HarnessError(f"The embedded Temporal server could not start: {error}.") from None
        yield server


async def running_address(database: Path) -> str | None:
    """The address of the server that has `database` open, if there is one."""
    with anyio.move_on_after(_START_SECONDS):
        while await anyio.Path(_beside(database, "lock")).exists():
            async with locked(_beside(database, "lock"), wait=0) as unused:
                if unused:
                    return None
            with suppress(FileNotFoundError):
                if address := await anyio.Path(_beside(database, "address")).read_text():
                    return address
            await anyio.sleep(0.1)  # it is starting or stopping
    return None


async def _start(stack: AsyncExitStack, settings: EmbeddedSettings, database: Path) -> EmbeddedServer:
    make_private_folder(database.parent)
    # Temporal takes no lock of its own, and two servers on one file would each run the same tasks.
    if not await stack.enter_async_context(locked(_beside(database, "lock"), _LOCK_SECONDS)):
        raise HarnessError(
            f"Another process is running the embedded Temporal server of {database}. Stop it, or use another "
            "state folder (--state-dir). To run several worker processes, start one Temporal server for them "
            "all and set [temporal] address."
        )
    address_file = _beside(database, "address")
    address_file.unlink(missing_ok=True)
    binary = await temporal_binary(settings)
    port = _reserve(settings.port)
    command = [str(binary), "server", "start-dev", "--headless", f"--ip={_HOST}", f"--port={port}", *_TUNING]
    command.append(_NO_FOREIGN_HOSTS)
    if settings.persist:
        _prepare(database)
        command += [f"--db-filename={database}", *_PRAGMAS]
    # The server needs none of our secrets, and the user's TEMPORAL_* variables are meant for another server.
    env = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    child = await stack.enter_async_context(tethered(command, temporal_variables(env, database.parent)))
    await _until_listening(child, port)
    if settings.persist:
        _beside(database, "unfinished").unlink(missing_ok=True)
    server = EmbeddedServer(f"{_HOST}:{port}", settings, child)
    stack.callback(address_file.unlink, missing_ok=True)
    address_file.touch(0o600)
    address_file.write_text(server.address)
    return server


def _prepare(database: Path) -> None:
    """Temporal makes its tables only in a file that it creates, so an interrupted first start is undone."""
    unfinished = _beside(database, "unfinished")
    if database.exists() and not unfinished.exists():
        database.chmod(0o600)
        return
    unfinished.touch()
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)


def _beside(database: Path, suffix: str) -> Path:
    return database.with_name(f"{database.name}.{suffix}")


def _reserve(port: int | None) -> int:
    """Checks that the port is free, or we would take whatever listens there for our own server."""
    try:
        listener = socket.create_server((_HOST, port or 0))
    except OSError as error:
        raise HarnessError(
            f"The embedded Temporal server cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Change or remove [temporal.embedded] port."
        ) from None
    # A connection that the listener closes first stays in TIME_WAIT, so nobody else is handed the port.
    with listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


async def _until_listening(child: Program, port: int) -> None:
    with anyio.move_on_after(_START_SECONDS):
        while not child.exited.is_set():
            with suppress(OSError):
                async with await anyio.connect_tcp(_HOST, port):
                    return
            await anyio.sleep(0.02)
    cause = child.ending if child.exited.is_set() else f"was not listening after {_START_SECONDS} s"
    raise HarnessError(f"The embedded Temporal server could not start: it {cause}.")
