"""What the commands add to a stop: a second Ctrl-C ends the service at once, and SIGHUP asks for a reload."""

import os
import signal
import threading
from typing import NoReturn

import anyio

from tiny_harness.process import StopSignals
from tiny_harness.telemetry.logs import get_logger

_STDERR = 2
_EXIT_SECONDS = 5

_log = get_logger(__name__)


class Signals(StopSignals):
    numbers = (*StopSignals.numbers, signal.SIGHUP)

    def __init__(self) -> None:
        super().__init__()
        self._reload = anyio.Event()
        self._began_on_terminal = os.isatty(_STDERR)

    def handle(self, number: signal.Signals) -> None:
        # A closed terminal sends SIGHUP too, and must not leave the service running unseen.
        terminal_closed = self._began_on_terminal and not os.isatty(_STDERR)
        if number == signal.SIGHUP and not terminal_closed:
            self._reload.set()
        elif number != signal.SIGINT:
            self.stop(number.name)
        elif not self.until_stop.cancel_called:
            self.stop("SIGINT; press Ctrl-C again to stop at once")
        else:
            _log.warning("stopping at once; unfinished tasks resume at the next start")
            exit_at_once(128 + number)

    async def reload_requested(self) -> None:
        """Wait for SIGHUP. Any number of them during a reload count as one more."""
        await self._reload.wait()
        self._reload = anyio.Event()


def exit_at_once(code: int = 1) -> NoReturn:
    """End as a crash would: every task is on disk, and child processes die with their parent."""
    os._exit(code)


def exit_soon(code: int) -> None:
    """Bound the exit. Python waits for every thread, and a tool that was given up on may never end."""
    timer = threading.Timer(_EXIT_SECONDS, exit_at_once, [code])
    timer.daemon = True
    timer.start()
