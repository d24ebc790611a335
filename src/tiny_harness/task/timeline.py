"""A call as the task's caller is shown it."""

import time
from typing import Literal

from pydantic import BaseModel, Field

from tiny_harness.task.transcript import Outcome


class TimelineEntry(BaseModel):
    """A delegation's children are the peer's own timeline."""

    kind: Literal["tool", "delegation"] = "tool"
    name: str
    request: str | None = None
    started_at: float = Field(default_factory=time.time)
    ended_at: float | None = None
    outcome: Outcome | None = None
    settled: Outcome | None = None
    """What an unknown outcome later turned out to be."""
    children: list["TimelineEntry"] = Field(default_factory=list["TimelineEntry"])
