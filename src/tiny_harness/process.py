"""Owning the process: what `serve` and the commands all do before their agents start, and after they stop."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Literal

import anyio

from tiny_harness.concurrency import racing
from tiny_harness.config import Settings
from tiny_harness.errors import HarnessError, exit_code
from tiny_harness.memory import exiting_without_memory
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.observe import flush, observe
from tiny_harness.web.connections import allow_enough_files

_log = get_logger(__name__)


class StopSignals:
    """SIGTERM and Ctrl-C cancel `until_stop`, which a service puts around all but its own closing."""

    numbers: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM)

    def __init__(self) -> None:
        self.until_stop = anyio.CancelScope()

    def handle(self, number: signal.Signals) -> None:
        self.stop(number.name)

    def stop(self, cause: str) -> None:
        if not self.until_stop.cancel_called:
            _log.info("stopping on %s", cause)
            self.until_stop.cancel()


async def run_process(
    settings: Settings,
    signals: StopSignals,
    service: Callable[[], Awaitable[int]],
    log_format: Literal["json", "text"] | None = None,
) -> int:
    """Set up logs, limits and signals, and run the service. Returns its exit code, or that of its error."""

    async def receive() -> None:
        async for number in received:
            signals.handle(number)

    code = 1
    try:
        observe(settings, log_format=log_format)
        ignore_cancelled_connections()
        allow_enough_files()
        with exiting_without_memory(), anyio.open_signal_receiver(*signals.numbers) as received:
            async with racing(receive):
                code = await service()
    except HarnessError as error:
        _log.error("%s", error)
        code = exit_code(error)
    flush()
    return code


def ignore_cancelled_connections() -> None:
    """Some Python releases, such as 3.11.7, log a traceback for each connection that a stop cuts short."""
    running = asyncio.get_running_loop()
    report = running.get_exception_handler() or type(running).default_exception_handler

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        if not isinstance(context.get("exception"), asyncio.CancelledError):
            report(loop, context)

    running.set_exception_handler(handle)
