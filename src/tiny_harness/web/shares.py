"""What one caller may have under way in this process: open requests, memory, and turns at slow work."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio
from anyio.lowlevel import RunVar

from tiny_harness.web.limits import Caller, Refusal

MAX_OPEN_REQUESTS = 1000
MAX_HELD = 64 * 1024 * 1024
_LARGE = 64 * 1024
_READS_AT_ONCE = 2  # Half of the store's readers.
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

    def hold(self, weight: int) -> None:
        """Count this much until the request ends. A caller's small requests, and a lone one, always pass."""
        if weight <= max(self.weight, _LARGE):
            return
        others = self._total.held - self.weight
        if self._limited and others and others + weight > MAX_HELD:
            raise Refusal(
                429,
                f"Your open requests and unread answers are over the limit of {MAX_HELD} bytes. "
                "Let some finish, or close them.",
                retry_after=1,
            )
        self._total.held, self.weight = others + weight, weight

    async def give_way(self) -> None:
        """Call before each slow conversion. Large requests take turns, and all else runs in between."""
        if self.weight:
            async with self._total.turn, self._turn:
                await anyio.sleep(self.weight * _PAUSE_SECONDS_PER_BYTE)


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
