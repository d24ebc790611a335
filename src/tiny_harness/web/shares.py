"""What one caller may have under way in this process: open requests, memory, and turns at slow work."""

from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import anyio
from anyio.lowlevel import RunVar

from tiny_harness.memory import give_back_soon
from tiny_harness.web.limits import Caller, Refusal

MAX_OPEN_REQUESTS = 1000
MAX_HELD = 64 * 1024 * 1024
_LARGE = 64 * 1024
_READS_AT_ONCE = 2  # Half of the store's readers.
_ROOM_SECONDS = 30
_LOOK_SECONDS = 0.1
_PAUSE_SECONDS_PER_BYTE = 25e-9


@dataclass
class _Total:
    """Of one caller's open requests."""

    requests: int = 0
    held: int = 0
    reads: anyio.Semaphore = field(default_factory=lambda: anyio.Semaphore(_READS_AT_ONCE, fast_acquire=True))
    turn: anyio.Lock = field(default_factory=anyio.Lock)


@dataclass
class _Callers:
    totals: dict[Caller, _Total] = field(default_factory=dict[Caller, _Total])
    turn: anyio.Lock = field(default_factory=anyio.Lock)


# The agents of an event loop share its time and its connections, so they count a caller together.
_callers = RunVar[_Callers]("callers")


class Share:
    """One request's part of what its caller has under way."""

    def __init__(self, total: _Total, turn: anyio.Lock, *, limited: bool) -> None:
        self._total, self._turn, self._limited = total, turn, limited
        self.reads = total.reads
        self.weight = 0
        self.to_convert = 0
        """The weight that is slow to convert. Files that have been lifted out are not."""

    def hold(self, weight: int) -> None:
        """Count this much until the request ends. A caller's small requests, and a lone one, always pass."""
        self.to_convert = max(self.to_convert, weight)
        if weight <= max(self.weight, _LARGE):
            return
        if not self._has_room(weight):
            raise Refusal(
                429,
                f"Your open requests and unread answers are over the limit of {MAX_HELD} bytes. "
                "Let some finish, or close them.",
                retry_after=1,
            )
        self._total.held += weight - self.weight
        self.weight = weight

    async def wait_for_room(self, weight: int) -> None:
        """Like `hold`, for an upload that has not been read yet. Someone who sends ten photos waits."""
        with anyio.move_on_after(_ROOM_SECONDS):
            while weight > _LARGE and not self._has_room(weight):  # noqa: ASYNC110 (It is rare and brief.)
                await anyio.sleep(_LOOK_SECONDS)
        self.hold(weight)

    def release_files(self) -> None:
        """They are stored, though the request may stay open for long."""
        kept = min(self.weight, self.to_convert)
        if kept < self.weight:
            give_back_soon()
        self._total.held -= self.weight - kept
        self.weight = kept

    async def give_way(self) -> None:
        """Call before each slow conversion. Large requests take turns, and all else runs in between."""
        if self.to_convert > _LARGE:
            await self.pause(self.to_convert)

    async def pause(self, size: int) -> None:
        async with self.turn():
            await anyio.sleep(size * _PAUSE_SECONDS_PER_BYTE)

    @asynccontextmanager
    async def turn(self) -> AsyncGenerator[None]:
        async with self._total.turn, self._turn:
            yield

    def _has_room(self, weight: int) -> bool:
        others = self._total.held - self.weight
        return not (self._limited and others and others + weight > MAX_HELD)


@contextmanager
def share_of(caller: Caller, *, limited: bool) -> Generator[Share]:
    if (callers := _callers.get(None)) is None:
        _callers.set(callers := _Callers())
    if (total := callers.totals.get(caller)) is None:
        total = callers.totals[caller] = _Total()
    if limited and total.requests >= MAX_OPEN_REQUESTS:
        raise Refusal(429, f"You have {MAX_OPEN_REQUESTS} requests open. Close some.", retry_after=1)
    share = Share(total, callers.turn, limited=limited)
    total.requests += 1
    try:
        yield share
    finally:
        total.requests -= 1
        total.held -= share.weight
        if not total.requests:
            del callers.totals[caller]
