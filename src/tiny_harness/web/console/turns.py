"""A task as one turn of a chat: all that was said, asked and done, in order."""

from collections import deque
from collections.abc import Callable, Iterator

from pydantic import JsonValue

from tiny_harness import wire
from tiny_harness.task.decisions import CHANGED_NOTHING
from tiny_harness.task.details import TIMELINE, describe_usage
from tiny_harness.task.events import MessageReceived, Status, StatusChanged, in_history
from tiny_harness.task.requests import Request, objects_in, warning_of
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.states import State
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.transcript import JsonObject
from tiny_harness.web.console.markdown import as_plain, as_tree, direction

MAX_FORMATTED = 50_000
"""Characters of one turn's Markdown. Parsing is slow, so what is older than these is shown as plain text."""


def turn_view(snapshot: Snapshot) -> JsonObject:
    task, status = snapshot.task, snapshot.task.status
    return {
        "id": task.id,
        "version": task.version,
        "state": task.state,
        "at": status.at,
        "goal": task.goal,
        "progress": "" if in_history(StatusChanged(status.seq, status, {})) else status.text,
        "ending": status.text if task.state.has_failed else "",
        "request": status.request and {"id": status.request.request_id, "type": status.request.type},
        "waiting": status.waiting and wire.dump(wire.WAITING, status.waiting),
        "message_ids": [
            e.message.get("messageId") for e in snapshot.history if isinstance(e, MessageReceived)
        ],
        "items": [*_formatted([*_Dialogue(snapshot).items()])],
        "files": [{"id": f.id, "name": f.name, "size": f.size, "url": f.url} for f in task.artifacts],
        "plan": [*task.plan] if snapshot.has_details else [],
        "usage": describe_usage(task.usage) if snapshot.has_details else None,
    }


class _Dialogue:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._task = snapshot, snapshot.task
        self._steps = deque(
            call.entry for _, call in sorted(self._task.calls.items()) if snapshot.has_details
        )
        self._statuses = {e.seq: e.status for e in snapshot.history if isinstance(e, StatusChanged)}
        self._messages = {e.seq for e in snapshot.history if isinstance(e, MessageReceived)}

    def items(self) -> Iterator[JsonObject]:
        # A request that was put again is shown once, in its last place.
        last_put = {s.request.request_id: seq for seq, s in self._statuses.items() if s.request}
        for event in self._snapshot.history:
            if isinstance(event, MessageReceived):
                yield from self._said(event)
            elif isinstance(event, StatusChanged):
                status, request = event.status, event.status.request
                yield from self._steps_before(status)
                yield from self._told(status)
                if request and last_put[request.request_id] == event.seq:
                    yield self._asked(request)
        yield from self._take_steps(lambda _: True)
        if self._snapshot.text and self._task.state is not State.COMPLETED:
            yield {"kind": "answer", "text": self._snapshot.text}

    def _said(self, event: MessageReceived) -> Iterator[JsonObject]:
        texts, files = list[str](), list[JsonValue]()
        for part in objects_in(event.message.get("parts")):
            match part:
                case {"text": str(text)} | {"data": {"request_id": _, "text": str(text)}}:
                    texts.append(text)
                case {"data": {"request_id": _}}:
                    pass  # It may have come too late. The request shows how it really ended.
                case {"data": data}:
                    texts.append(wire.text_of([wire.data_part(data)]))
                case {"metadata": {wire.FILE_KEY: dict(stored)}}:
                    files.append({**stored, "name": part.get("filename")})
                case _:
                    files.append({"name": part.get("filename"), "url": part.get("url")})
        if (text := "\n".join(filter(None, texts))) or files:
            yield {"kind": "said", "text": text, "dir": direction(text), "files": files}

    def _told(self, status: Status) -> Iterator[JsonObject]:
        if request := status.request:
            note = status.text.rpartition(request.text)[0].removesuffix(f"{request.asked_by} asks: ")
        elif status.waiting:
            note = status.text.removesuffix(status.waiting.text)
        elif status.spoken and status.seq - 1 in self._messages and status.text.endswith(CHANGED_NOTHING):
            note = status.text
        else:
            note = ""
            if status.spoken or status.state is State.COMPLETED:
                yield {"kind": "data" if status.is_data else "answer", "text": status.text}
        if note:
            yield {"kind": "note", "text": note.strip()}

    def _asked(self, request: Request) -> JsonObject:
        key = request.request_id
        call = next((call for call in self._task.calls.values() if key in call.verdicts), None)
        is_approval, verdict = request.type == "approval", call.verdicts[key] if call else None
        # A peer's request stands on the delegation, whose own arguments may have been edited.
        is_own = call and (request.asked_by, request.tool) == (self._task.agent, call.tool_call.name)
        edited = call.edited | call.bound if call and is_own and call.edited is not None else None
        return {
            "kind": request.type,
            "id": key,
            "asked_by": request.asked_by,
            "text": "" if is_approval else request.text,
            "options": [*request.options],
            "tool": request.tool,
            "arguments": request.arguments,
            "warning": warning_of(request),
            "verdict": verdict,
            "edited": edited if verdict == "approved" and edited != request.arguments else None,
        }

    def _steps_before(self, status: Status) -> Iterator[JsonObject]:
        """What the model says with its calls comes before them, and what a call asks comes after it."""
        if status.spoken:
            return self._take_steps(lambda step: step.ended_at is not None and step.ended_at <= status.at)
        return self._take_steps(lambda step: step.started_at <= status.at)

    def _take_steps(self, is_due: Callable[[TimelineEntry], bool]) -> Iterator[JsonObject]:
        steps: list[TimelineEntry] = []
        while self._steps and is_due(self._steps[0]):
            steps.append(self._steps.popleft())
        if steps:
            yield {"kind": "steps", "steps": TIMELINE.dump_python(steps, exclude_none=True)}


def _formatted(items: list[JsonObject]) -> list[JsonObject]:
    room = MAX_FORMATTED
    for item in reversed(items):
        if item["kind"] in ("answer", "question"):
            room -= len(text := str(item.pop("text")))
            item["markdown"] = as_tree(text) if room >= 0 else as_plain(text)
    return items
