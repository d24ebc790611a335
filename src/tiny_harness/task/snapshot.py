"""A task as its caller is shown it at one moment."""

from collections.abc import Sequence
from typing import NamedTuple

from tiny_harness.task.events import Event, TextStreamed, in_history
from tiny_harness.task.states import State
from tiny_harness.task.task import Task


class Snapshot(NamedTuple):
    task: Task
    history: Sequence[Event]
    text: str
    """The answer so far."""

    @classmethod
    def of(cls, task: Task, events: Sequence[Event]) -> "Snapshot":
        history = [event for event in events if in_history(event)]
        if task.state is State.COMPLETED:
            return cls(task, history, task.status.text)
        pieces = (e.text for e in events if isinstance(e, TextStreamed) and 0 < task.text_from <= e.seq)
        return cls(task, history, "".join(pieces))
