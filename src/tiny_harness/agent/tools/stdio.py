"""An MCP server as a child process.

The SDK's own transport hides the process, so it can neither tell that an idle server has died nor
end what a server leaves behind. Here each server leads a process group, and a warden ends that group.
"""

import logging
import math
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, Process
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCMessage, JSONRPCNotification, jsonrpc_message_adapter

from tiny_harness.agent.tools.lines import LineTooLong, whole_lines, without_half_pairs
from tiny_harness.config.settings import McpSettings
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import redact

logger = get_logger(__name__)

_LOGGED_LINES_A_MINUTE = 300
_LOGGED_CHARACTERS = 2000
# Output that answers nothing is read no faster than this, so a flood slows the server and not the agents.
_NOISE_BYTES_A_SECOND = 2_000_000
_GRACE = 2
# The warden's stdin closes when we close it or when we die, even by SIGKILL.
_WARDEN = 'read group || exit; read _; kill -s TERM -- "-$group" || exit; sleep 1; kill -s KILL -- "-$group"'
_PIPE_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]


class StdioServer:
    """One run of a server's command. `on_exit` is called as soon as it can no longer answer."""

    def __init__(
        self, name: str, settings: McpSettings, secrets: Mapping[str, str], on_exit: Callable[[], None]
    ) -> None:
        self._name = name
        self._settings = settings
        self._secrets = secrets
        self._on_exit = on_exit
        self._last_line = ""
        self._minute_ends = -math.inf
        self._lines_this_minute = 0

    @property
    def last_words(self) -> str:
        """The last line of its stderr, which usually says why it died."""
        return _shortened(self._last_line)

    @asynccontextmanager
    async def transport(self) -> AsyncGenerator[Streams]:
        answers, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, requests = anyio.create_memory_object_stream[SessionMessage]()
        with answers, incoming, outgoing, requests:
            async with self._running() as process, anyio.create_task_group() as tasks:
                assert process.stdin and process.stdout
                tasks.start_soon(self._read, process.stdout, answers)
                tasks.start_soon(self._write, requests, process.stdin, answers)
                tasks.start_soon(self._watch, process, answers)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _running(self) -> AsyncGenerator[Process]:
        settings = self._settings
        command = sys.executable if settings.command == "python" else str(settings.command)
        reading = anyio.CancelScope(shield=True)  # What a server says while it stops is logged too.
        async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
            stack.callback(reading.cancel)
            warden = await anyio.open_process(
                ["/bin/sh", "-c", _WARDEN],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=get_default_environment(),
                start_new_session=True,
            )
            children = [warden]
            stack.push_async_callback(_stop, children)
            process = await anyio.open_process(
                [command, *settings.args],
                cwd=settings.cwd,
                env={**get_default_environment(), **settings.env, **self._secrets},
                start_new_session=True,
            )
            children.insert(0, process)
            assert warden.stdin and process.stderr
            with anyio.CancelScope(shield=True):
                await warden.stdin.send(b"%d\n" % process.pid)
            tasks.start_soon(self._read_stderr, process.stderr, reading)
            yield process

    async def _read(
        self, stdout: ByteReceiveStream, answers: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        with answers, suppress(*_PIPE_CLOSED):
            try:
                async for lines in whole_lines(stdout):
                    noise = 0
                    for line in lines.split("\n"):
                        message = _parse(line)
                        if message is None:
                            self._log(logging.WARNING, "MCP server %s wrote to stdout: %s", line)
                        # Nothing listens to notifications, so they are dropped here.
                        if message is None or isinstance(message, JSONRPCNotification):
                            noise += len(line) + 1
                        else:
                            await answers.send(SessionMessage(message))
                    await _pause_for(noise)
            except LineTooLong as error:
                logger.error("MCP server %s is stopped: %s", self._name, error)
        self._on_exit()

    async def _write(
        self,
        requests: MemoryObjectReceiveStream[SessionMessage],
        stdin: ByteSendStream,
        answers: MemoryObjectSendStream[SessionMessage | Exception],
    ) -> None:
        with answers, suppress(*_PIPE_CLOSED):
            async for request in requests:
                line = request.message.model_dump_json(by_alias=True, exclude_unset=True)
                await stdin.send(line.encode() + b"\n")
        self._on_exit()

    async def _watch(
        self, process: Process, answers: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        """Notices an exit although a child of the server holds its stdout open."""
        with answers:
            await process.wait()
            await anyio.sleep(0.5)  # An answer written just before the exit is still in the pipe.
        self._on_exit()

    async def _read_stderr(self, stderr: ByteReceiveStream, scope: anyio.CancelScope) -> None:
        with scope, suppress(*_PIPE_CLOSED):
            with suppress(LineTooLong):
                async for lines in whole_lines(stderr):
                    for line in filter(str.strip, lines.split("\n")):
                        self._last_line = line
                        self._log(logging.INFO, "MCP server %s: %s", line)
                    await _pause_for(len(lines))
            async for chunk in stderr:  # A server blocks if nobody reads.
                await _pause_for(len(chunk))

    def _log(self, level: int, template: str, line: str) -> None:
        if not line.strip():
            return
        if (now := time.monotonic()) > self._minute_ends:
            self._minute_ends, self._lines_this_minute = now + 60, 0
        self._lines_this_minute += 1
        if self._lines_this_minute <= _LOGGED_LINES_A_MINUTE:
            logger.log(level, template, self._name, _shortened(line))
        elif self._lines_this_minute == _LOGGED_LINES_A_MINUTE + 1:
            logger.warning(
                "MCP server %s wrote over %d lines in a minute; the rest of that minute is not logged",
                self._name,
                _LOGGED_LINES_A_MINUTE,
            )


def _parse(line: str) -> JSONRPCMessage | None:
    if "jsonrpc" not in line:
        return None
    try:
        return jsonrpc_message_adapter.validate_json(without_half_pairs(line), by_name=False)
    except ValueError:
        return None


def _shortened(line: str) -> str:
    # Redacted a little past the cut, so that the cut cannot leave half a secret behind.
    return redact(line[: _LOGGED_CHARACTERS + 4096])[:_LOGGED_CHARACTERS].rstrip()


async def _pause_for(noise: int) -> None:
    if noise > 1000:
        await anyio.sleep(min(noise / _NOISE_BYTES_A_SECOND, 0.1))


async def _stop(children: list[Process]) -> None:
    """The order that MCP prescribes: the server's input ends, then the warden sends SIGTERM and SIGKILL."""
    for child in children:
        with anyio.move_on_after(_GRACE, shield=True):
            assert child.stdin
            with suppress(*_PIPE_CLOSED):
                await child.stdin.aclose()
            await child.wait()
    for child in children:
        with anyio.move_on_after(_GRACE, shield=True):
            await child.aclose()
