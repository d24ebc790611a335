"""A call as the task's caller is shown it."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from tiny_harness.task.transcript import Outcome

MAX_ENTRIES = 100
MAX_IN_ONE_LIST = 50
MAX_LEVELS = 8
MAX_TEXT = 200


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
    cause: Literal["not_run", "stopped"] | None = None
    """Of an error that is no failure of the call: it never began, or a cancel or its task's end cut it."""
    children: list["TimelineEntry"] = Field(default_factory=list["TimelineEntry"])


def trimmed(timeline: JsonValue) -> list[JsonValue]:
    """What a parent keeps of a peer's timeline: the upper levels first, and the newest entries of each."""
    top: list[JsonValue] = []
    room, lists = MAX_ENTRIES, deque([(timeline, top, 1)])
    while lists and room:
        entries, kept, level = lists.popleft()
        for entry in entries[-min(room, MAX_IN_ONE_LIST) :] if isinstance(entries, list) else ():
            if isinstance(entry, dict):
                children: list[JsonValue] = []
                cut = {key: value[:MAX_TEXT] for key, value in entry.items() if isinstance(value, str)}
                kept.append({**entry, **cut, "children": children})
                room -= 1
                if level < MAX_LEVELS:
                    lists.append((entry.get("children"), children, level + 1))
    return top


def copy_settlements(originals: Iterable[TimelineEntry], copies: Iterable[TimelineEntry]) -> None:
    """A parent's copy of its child's timeline ends with the child, and a call can be settled after that."""
    by_start = {entry.started_at: entry for entry in originals}
    for copy in copies:
        if original := by_start.get(copy.started_at):
            copy.settled = original.settled
            copy_settlements(original.children, copy.children)
