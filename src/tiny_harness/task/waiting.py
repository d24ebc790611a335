"""What a task waits for when its caller can do nothing about it. It crosses any number of hops unchanged."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime
from pydantic.dataclasses import dataclass


@dataclass(frozen=True)
class Waiting:
    reason: Literal["approval"]
    until: AwareDatetime | None = None
    type: Literal["waiting"] = "waiting"

    @property
    def text(self) -> str:
        latest = f", until {self.until:%Y-%m-%d %H:%M %Z} at the latest" if self.until else ""
        return f"This waits for an approver's decision{latest}. It then goes on by itself."


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
