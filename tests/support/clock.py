"""Time for tests of deadlines. They reach the state that they test first, and then bring the time about."""

import asyncio
import sys
import time


class Clock:
    """The time that the rules of tasks and calls read.

    Temporal's timers keep real time. While this clock is stopped, one that fires finds nothing due and is
    set again. So after `advance` or `resume`, it is still a real timer that has to bring the task back.
    """

    def __init__(self, monkeypatch):
        self._stopped_at, self._ahead = None, 0
        for name, module in [*sys.modules.items()]:
            is_rule = name.startswith(("tiny_harness.task.", "tiny_harness.calls."))
            if is_rule and vars(module).get("time") is time:
                monkeypatch.setattr(module, "time", self)

    def time(self):
        return self._stopped_at or time.time() + self._ahead

    def stop(self):
        self._stopped_at = self.time()

    def advance(self, seconds):
        self._stopped_at += seconds

    def resume(self, *, skipping):
        self._stopped_at, self._ahead = None, self._stopped_at + skipping - time.time()


def skip_timeouts(seconds):
    """Move the event loop's clock on for good, so that each time-out of up to `seconds` runs out now."""
    loop = asyncio.get_running_loop()
    before = loop.time
    loop.time = lambda: before() + seconds
