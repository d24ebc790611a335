"""SIGTERM and Ctrl-C stop the service, a second Ctrl-C ends it at once, and SIGHUP asks for a reload."""

import os
import signal
import threading
from typing import NoReturn

import anyio

from tiny_harness.telemetry.logs import get_logger
from tiny_harness_supervisor.tree import Component

_STDERR = 2
_EXIT_SECONDS = 5

_log = get_logger(__name__)


class Signals:
    def __init__(self) -> None:
        self.until_stop = anyio.CancelScope()
        self._reload = anyio.Event()

    async def receive(self, component: Component) -> None:
        began_on_terminal = os.isatty(_STDERR)
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as received:
            component.started()
            async for number in received:
                # A closed terminal sends SIGHUP too, and must not leave the service running unseen.
                terminal_closed = began_on_terminal and not os.isatty(_STDERR)
                if number == signal.SIGHUP and not terminal_closed:
                    self._reload.set()
                elif not self.until_stop.cancel_called:
                    hint = "; press Ctrl-C again to stop at once" if number == signal.SIGINT else ""
                    _log.info("stopping on %s%s", number.name, hint)
                    self.until_stop.cancel()
                elif number == signal.SIGINT:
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
