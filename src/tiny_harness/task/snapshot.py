"""A task as its caller is shown it at one moment."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from pydantic_core import to_json

from tiny_harness.json_size import weigh
from tiny_harness.task.events import (
    Event,
    FileAdded,
    MessageReceived,
    StatusChanged,
    TextStreamed,
    in_history,
)
from tiny_harness.task.states import State
from tiny_harness.task.task import Task

MAX_WEIGHT = 4 * 1024 * 1024
"""Of a task's history, and of a page of tasks, in one answer."""


class Snapshot(NamedTuple):
    task: Task
    history: Sequence[Event]
    text: str
    """The answer so far."""
    weight: int
    has_details: bool = True
    url: str = ""
    """The agent's, under which the task's files are."""

    @classmethod
    def of(
        cls,
        task: Task,
        newest_first: Iterable[Event],
        pieces: Iterable[Event],
        length: int | None,
        room: float,
    ) -> "Snapshot":
        """With the newest `length` messages, or as many as fit in `room`. The very newest always does."""
        history: list[Event] = []
        weight = 0
        for event in islice(filter(in_history, newest_first), length):
            more = weigh(to_json(_said(event)))
            if history and weight + more > room:
                break
            history.append(event)
            weight += more
        text = task.status.text
        if task.state is not State.COMPLETED:
            text = "".join(
                e.text for e in pieces if isinstance(e, TextStreamed) and 0 < task.text_from <= e.seq
            )
        weight += len(text) + weigh(
            to_json([task.status, task.artifacts, *(call.entry for call in task.calls.values())])
        )
        return cls(task, history[::-1], text, weight)


def _said(event: Event) -> object:
    match event:
        case MessageReceived():
            return event.message
        case StatusChanged():
            return event.status
        case TextStreamed():
            return event.text
        case FileAdded():
            return event.file
