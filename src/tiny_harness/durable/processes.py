"""Child processes that cannot outlive this one, and the file locks that keep two processes apart."""

import asyncio
import subprocess
import threading
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
import filelock

from tiny_harness.telemetry.logs import get_logger

logger = get_logger(__name__)

_STOP_SECONDS = 3
# The kernel closes our end of this shell's stdin however we die. The shell then kills its process group.
_TETHER = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class Program:
    """A running program. Its output is logged at DEBUG, and the last of it is kept to explain an exit."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self.exited = asyncio.Event()
        self._process = process
        self._last_lines = deque[str](maxlen=3)
        # A thread, because whoever stops the program need not be the task that started it.
        threading.Thread(target=self._follow, args=(name, asyncio.get_running_loop()), daemon=True).start()

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    @property
    def ending(self) -> str:
        """Such as `exited with status 1: disk full`."""
        code = self._process.returncode
        if code < 0:
            return f"was killed by signal {-code}"
        return f"exited with status {code}: {' '.join(self._last_lines)}".removesuffix(": ").rstrip(".")

    async def stop(self) -> None:
        """Kills it: Temporal syncs every commit, and would spend 1 to 2 s of a SIGTERM on its own polls."""
        self._process.kill()
        with anyio.move_on_after(_STOP_SECONDS, shield=True):
            await self.exited.wait()

    def _follow(self, name: str, loop: asyncio.AbstractEventLoop) -> None:
        with self._process:
            for line in filter(None, map(str.strip, self._process.stdout or ())):
                logger.debug("%s: %s", name, line)
                self._last_lines.append(line[:300])
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self.exited.set)


@asynccontextmanager
async def tethered(command: Sequence[str], env: Mapping[str, str]) -> AsyncGenerator[Program]:
    """Runs `command` in a process group of its own, where Ctrl-C does not reach it. Raises OSError."""
    async with AsyncExitStack() as stack:
        tether = stack.enter_context(
            subprocess.Popen(_TETHER, stdin=subprocess.PIPE, env={}, process_group=0)  # noqa: ASYNC220
        )
        # A forked copy of this process may hold the pipe open, so an orderly stop writes to it.
        stack.callback(tether.communicate, b"\n")
        process = subprocess.Popen(  # noqa: ASYNC220
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=env,
            umask=0o077,
            process_group=tether.pid,
        )
        program = Program(Path(command[0]).name, process)
        stack.push_async_callback(program.stop)
        yield program


@asynccontextmanager
async def locked(path: Path, wait: float) -> AsyncGenerator[bool]:
    """Yields whether the lock was taken within `wait` seconds. The kernel frees a dead process's lock."""
    lock = filelock.FileLock(path, mode=0o600, blocking=False, thread_local=False)
    deadline = anyio.current_time() + wait
    while True:
        with suppress(filelock.Timeout):
            lock.acquire()
        if lock.is_locked or anyio.current_time() >= deadline:
            break
        await anyio.sleep(0.05)
    try:
        yield lock.is_locked
    finally:
        lock.release()
