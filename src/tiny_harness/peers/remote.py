"""An A2A task as a client sees it, kept up to date from the events of a stream. There is no I/O here."""

from collections.abc import Iterable
from itertools import chain, groupby

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.task.details import TASK_KEY, TIMELINE, TIMELINE_KEY
from tiny_harness.task.requests import Request
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.waiting import Waiting

_THOUGHTS = {"thought", "thinking", "reasoning"}
_TOOL_TRAFFIC = {"function_call", "function_response", "tool_call", "tool_response"}


class RemoteTask:
    def __init__(self, task: a2a.Task | None = None) -> None:
        self.task = a2a.Task() if task is None else task

    def apply(self, event: a2a.StreamResponse) -> None:
        task = self.task
        if event.HasField("task"):
            task.CopyFrom(event.task)
        elif event.HasField("message"):  # An agent may answer without making a task.
            task.context_id = event.message.context_id
            task.status.CopyFrom(a2a.TaskStatus(state="TASK_STATE_COMPLETED", message=event.message))
        elif event.HasField("status_update"):
            update = event.status_update
            task.id, task.context_id = update.task_id, update.context_id
            task.status.CopyFrom(update.status)
            task.metadata.MergeFrom(update.metadata)
        elif event.HasField("artifact_update"):
            task.id, new = event.artifact_update.task_id, event.artifact_update.artifact
            known = next((old for old in task.artifacts if old.artifact_id == new.artifact_id), None)
            if known is None:
                task.artifacts.append(new)
            elif event.artifact_update.append:
                known.parts.extend(new.parts)
            else:
                known.CopyFrom(new)

    @property
    def state(self) -> str:
        known = self.task.status.state in a2a.TaskState.values()
        return wire.state_name(self.task.status.state) if known else "UNSPECIFIED"

    @property
    def ended(self) -> bool:
        return self.state in ("COMPLETED", "FAILED", "CANCELED", "REJECTED")

    @property
    def needs_reply(self) -> bool:
        return self.state in ("INPUT_REQUIRED", "AUTH_REQUIRED") and not self.waiting

    @property
    def waiting(self) -> Waiting | None:
        """What it waits for that no reply can give, if it says so in our format."""
        parts, may_wait = self.task.status.message.parts, self.state in ("AUTH_REQUIRED", "WORKING")
        return wire.find_data(wire.WAITING, parts, "type") if may_wait and len(parts) > 1 else None

    @property
    def request(self) -> Request | None:
        """What it asks, if it does so in our format. A response must name that request."""
        return wire.find_data(wire.REQUEST, self.task.status.message.parts) if self.needs_reply else None

    @property
    def artifact_text(self) -> str:
        """Its calls of its own tools are left out, unless they are all that it has to show."""
        artifacts = [a for a in self.task.artifacts if not (len(a.parts) == 1 and wire.stored_id(a.parts[0]))]
        for tool_traffic in (False, True):
            texts = (_joined(spoken(a.parts, tool_traffic=tool_traffic)) for a in artifacts)
            if text := "\n".join(filter(None, texts)):
                return text
        return ""

    @property
    def typed_answer(self) -> str | None:
        """The JSON of one of our agents' typed answers, as it was written. A data part loses its order."""
        parts = self.task.status.message.parts
        is_ours = self.state == "COMPLETED" and TASK_KEY in self.task.metadata.fields
        return parts[0].text if is_ours and len(parts) == 2 and parts[1].HasField("data") else None

    @property
    def last_words(self) -> str:
        its_own = (each for each in reversed(self.task.history) if each.role == a2a.Role.ROLE_AGENT)
        for message in chain([self.task.status.message], its_own):
            if parts := spoken(message.parts) or spoken(message.parts, tool_traffic=True):
                return wire.text_of(parts)
        return ""

    @property
    def timeline(self) -> list[TimelineEntry]:
        return wire.parse(TIMELINE, wire.to_json(self.task.metadata).get(TIMELINE_KEY)) or []


def spoken(parts: Iterable[a2a.Part], *, tool_traffic: bool = False) -> list[a2a.Part]:
    """The parts that are meant for the caller. Frameworks also send their thoughts and their tool calls."""
    hidden = _THOUGHTS if tool_traffic else _THOUGHTS | _TOOL_TRAFFIC
    return [part for part in parts if hidden.isdisjoint(_marks(part))]


def _joined(parts: Iterable[a2a.Part]) -> str:
    """Texts in a row are the pieces of one. Any other part gets a line of its own."""
    runs = groupby(parts, key=lambda part: part.HasField("text"))
    return "\n".join(wire.text_of(run, "" if is_text else "\n") for is_text, run in runs)


def _marks(part: a2a.Part) -> Iterable[str]:
    """A framework may put its own prefix on a key, as in `adk_thought` and `adk_type`."""
    for key, value in part.metadata.fields.items():
        if (name := key.rpartition("_")[2]) == "type":
            yield value.string_value
        elif value.bool_value:
            yield name
