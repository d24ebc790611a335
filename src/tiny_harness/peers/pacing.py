"""Keeping the checks of many waiting delegations to a rate that does not grow with their number."""

import time
from collections import OrderedDict

CHECKS_PER_SECOND = 5
_LATE_SECONDS = 60
"""A check this overdue was made by another process."""


class Pacing:
    def __init__(self) -> None:
        self._due = OrderedDict[str, float]()

    def join(self, call_id: str, seconds: float) -> float:
        """How long this call waits for its next check: `seconds`, or longer the more calls are waiting."""
        now = time.monotonic()
        while self._due and next(iter(self._due.values())) < now - _LATE_SECONDS:
            self._due.popitem(last=False)
        self.leave(call_id)
        seconds = max(seconds, (len(self._due) + 1) / CHECKS_PER_SECOND)
        self._due[call_id] = now + seconds
        return seconds

    def leave(self, call_id: str) -> None:
        self._due.pop(call_id, None)
