"""Slow imports and set-up, kept off the event loop."""

import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

T = TypeVar("T")

_one_at_a_time = threading.Lock()
"""Agents start together, and threads that import one package can deadlock."""


async def load(build: Callable[[], T]) -> T:
    def locked() -> T:
        with _one_at_a_time:
            return build()

    return await anyio.to_thread.run_sync(locked, abandon_on_cancel=True)
