"""Giving memory back, and ending a process that has run out of it.

Under a cap such as `ulimit -v` the kernel kills nobody. Allocations fail instead, in any library, and most
such errors are caught and logged. The process would live on with parts of it dead.
"""

import asyncio
import ctypes
import mmap
import os
import resource
import threading
from collections.abc import Generator
from contextlib import contextmanager

from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

_SPARE_BYTES = 64 * 1024 * 1024
_LOOK_SECONDS = 0.05
_UNCAPPED_LOOK_SECONDS = 1  # A cap can also be put on a running process.


def give_back_soon() -> None:
    """glibc keeps what an upload has freed, for the life of the process. Other allocators need no asking."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        asyncio.get_running_loop().call_later(1, trim, 0)


@contextmanager
def exiting_without_memory() -> Generator[None]:
    """For whoever owns the process. It ends as in a crash, which loses no task, before allocations fail."""
    left = threading.Event()
    # A thread, so that it does not depend on the event loop.
    threading.Thread(target=_watch, args=[left], name="memory", daemon=True).start()
    try:
        yield
    finally:
        left.set()


def _is_capped() -> bool:
    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)


def _watch(left: threading.Event) -> None:
    try:
        while not left.wait(_LOOK_SECONDS if _is_capped() else _UNCAPPED_LOOK_SECONDS):
            mmap.mmap(-1, _SPARE_BYTES, flags=mmap.MAP_PRIVATE).close()  # Never touched, so it costs nothing.
    except (OSError, MemoryError):
        try:
            log.critical(
                "out of memory, so exiting. Raise the cap; unfinished tasks resume at the next start"
            )
        finally:
            os._exit(1)
