"""What a task waits for when its caller can do nothing about it. It crosses any number of hops unchanged."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime
from pydantic.dataclasses import dataclass

MAX_NOTE = 200
TIME_NOW = "It is now"
_LONG_SECONDS = 60
_WORDING = {
    "approval": "This waits for an approver's decision{note}{latest}. It then goes on by itself.",
    "callback": "This waits for an answer from outside{note}{latest}. It then goes on by itself.",
    "time": "This sleeps{until}{note}. A message wakes it sooner.",
}


@dataclass(frozen=True)
class Waiting:
    reason: Literal["approval", "callback", "time"]
    until: AwareDatetime | None = None
    note: Annotated[str, AfterValidator(lambda text: " ".join(text[:MAX_NOTE].split()))] | None = None
    """Why it sleeps, or the tool whose answer it waits for."""
    type: Literal["waiting"] = "waiting"

    @property
    def text(self) -> str:
        until = f" until {self.until:%Y-%m-%d %H:%M:%S %Z}" if self.until else ""
        note = f" ({self.note.rstrip('.')})" if self.note else ""
        return _WORDING[self.reason].format(
            until=until, latest=until and f",{until} at the latest", note=note
        )

    @property
    def ends_at(self) -> float:
        return self.until.timestamp() if self.until else math.inf

    @property
    def is_long(self) -> bool:
        """Whether a client had better not sit through it."""
        return self.reason == "approval" or self.ends_at > time.time() + _LONG_SECONDS


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def time_now() -> str:
    """As a model is told it."""
    return f"{TIME_NOW} {datetime.now(UTC):%A, %Y-%m-%dT%H:%M:%SZ}."
