"""What an operator looks for: what went wrong in a task or below it, and what it waits for."""

from typing import Literal

from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Trouble

Wait = Literal["question", "approval", "time", "callback"]


def note_calls(task: Task) -> None:
    """A commit loads only some of a task's calls, so the task remembers what the others had."""
    troubles, unknown = set(task.troubles), set(task.unknown_calls)
    for call in task.calls.values():
        found: set[Trouble] = set(call.sub_task.troubles if call.sub_task else ())
        if call.entry.outcome in ("error", "denied"):
            found.add(call.entry.outcome)
        (unknown.add if call.is_unknown or "unknown" in found else unknown.discard)(call.number)
        troubles |= found - {"unknown"}
    task.troubles, task.unknown_calls = sorted(troubles), sorted(unknown)


def troubles_of(task: Task) -> list[Trouble]:
    found: set[Trouble] = set(task.troubles)
    if task.unknown_calls:
        found.add("unknown")
    if task.state.has_failed:
        found.add("failed")
    return sorted(found)


def wait_of(task: Task) -> Wait | None:
    request, waiting = task.status.request, task.status.waiting
    return request.type if request else waiting.reason if waiting else None
