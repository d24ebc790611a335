"""One task as a person in a terminal is shown it."""

from collections.abc import Iterator, Sequence

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.peers.files import file_parts
from tiny_harness.peers.remote import RemoteTask, spoken
from tiny_harness.task.details import TASK_KEY
from tiny_harness.task.timeline import TimelineEntry

_OUTCOMES = {"ok": "done", "error": "failed", "denied": "denied", "unknown": "OUTCOME UNKNOWN"}
_CAUSES = {"not_run": "did not run", "stopped": "stopped"}


class ChatTurn(RemoteTask):
    reconnecting = False

    def __init__(self, task: a2a.Task | None = None, *, stops_at_wait: bool = False) -> None:
        super().__init__(task)
        self._stops_at_wait = stops_at_wait

    @property
    def running(self) -> bool:
        """Whether there is more to follow. A wait may last for days, so a command does not sit through it."""
        is_left = self._stops_at_wait and self.waiting and self.waiting.is_long
        return not (self.ended or self.needs_reply or is_left)

    @property
    def status_text(self) -> str:
        """Progress while it runs; then the question, or the cause of a failure."""
        return words_of(self.task.status.message)

    @property
    def answer(self) -> str:
        """The text so far. Until the task completes, the agent may take it back."""
        return (
            self.typed_answer or self.artifact_text or (self.last_words if self.state == "COMPLETED" else "")
        )

    @property
    def files(self) -> list[a2a.Part]:
        return file_parts(self.task)

    @property
    def goal(self) -> str:
        match wire.to_json(self.task.metadata).get(TASK_KEY):
            case {"goal": str(goal)}:
                return goal
            case _:
                return words_of(self.task.history[0]) if self.task.history else self.task.id

    @property
    def steps(self) -> list[tuple[int, TimelineEntry]]:
        """Tool calls and delegations in reading order, each with its depth."""
        return list(_flatten(self.timeline, 0))

    def apply(self, event: a2a.StreamResponse) -> None:
        self.reconnecting = False
        super().apply(event)


def words_of(message: a2a.Message) -> str:
    """What a person would say that the message says."""
    if text := wire.text_of(part for part in spoken(message.parts) if part.text or wire.is_file(part)):
        return text
    if response := wire.find_data(wire.RESPONSE, message.parts):
        verdict = {True: "Approved", False: "Denied", None: ""}[response.approved]
        return ": ".join(filter(None, [verdict, response.text]))
    return wire.text_of(spoken(message.parts, tool_traffic=True))


def describe(step: TimelineEntry) -> str:
    """Such as "get_order: done (0.2 s)"."""
    name = f"ask_{step.name}" if step.kind == "delegation" else step.name
    if step.outcome is None:
        return name
    if step.outcome == "unknown":
        return f"{name}: {_OUTCOMES[step.outcome]}, it may have taken effect"
    if step.cause:
        return f"{name}: {_CAUSES[step.cause]}"
    return f"{name}: {_OUTCOMES[step.outcome]} ({(step.ended_at or step.started_at) - step.started_at:.1f} s)"


def _flatten(entries: Sequence[TimelineEntry], depth: int) -> Iterator[tuple[int, TimelineEntry]]:
    for entry in entries:
        yield depth, entry
        yield from _flatten(entry.children, depth + 1)
