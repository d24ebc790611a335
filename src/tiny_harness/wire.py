"""Our values as A2A messages, and back."""

import json
from collections.abc import Iterable
from typing import TypeVar, cast

from a2a import types as a2a
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message as Proto
from pydantic import JsonValue, TypeAdapter, ValidationError

from tiny_harness.task.budget import Lineage
from tiny_harness.task.details import details, without_details
from tiny_harness.task.events import Event, MessageReceived, Status, StatusChanged, TextStreamed
from tiny_harness.task.numbers import LARGEST_EXACT, quote_large_numbers
from tiny_harness.task.people import Participant
from tiny_harness.task.requests import Incoming, Request, Response
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.states import State
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task.waiting import Waiting

T = TypeVar("T")

TASK_EXTENSION = "urn:tiny-harness:task:v1"
LINEAGE_KEY = "tiny-harness/delegation"
RETURN_AT_WAIT_KEY = "tiny-harness/return-at-wait"
PARTICIPANT_HEADER = "X-Participant-Id"
PUSH_TOKEN_HEADER = "X-A2A-Notification-Token"

REQUEST, RESPONSE, LINEAGE = TypeAdapter(Request), TypeAdapter(Response), TypeAdapter(Lineage)
USER, WAITING = TypeAdapter(Participant), TypeAdapter(Waiting)


def task_to_wire(snapshot: Snapshot) -> a2a.Task:
    task, history, text, _, has_details = snapshot
    return a2a.Task(
        id=task.id,
        context_id=task.context_id,
        status=_status(task.id, task.context_id, task.status),
        artifacts=[_answer(text)] if text else [],
        history=[message for event in history if (message := _spoken(task, event))],
        metadata=details(task) if has_details else without_details(details(task)),
    )


def status_to_wire(task_id: str, context_id: str, event: StatusChanged) -> a2a.TaskStatusUpdateEvent:
    status = _status(task_id, context_id, event.status)
    return a2a.TaskStatusUpdateEvent(
        task_id=task_id, context_id=context_id, status=status, metadata=event.metadata
    )


def text_to_wire(task: Task, event: TextStreamed) -> a2a.TaskArtifactUpdateEvent:
    return a2a.TaskArtifactUpdateEvent(
        task_id=task.id,
        context_id=task.context_id,
        artifact=_answer(event.text),
        append=event.append,
        last_chunk=event.last,
    )


def data_part(data: JsonValue) -> a2a.Part:
    return ParseDict({"data": quote_large_numbers(data), "mediaType": "application/json"}, a2a.Part())


def dump(adapter: TypeAdapter[T], value: T) -> JsonObject:
    return adapter.dump_python(value, mode="json", exclude_none=True)


def parse(adapter: TypeAdapter[T], value: JsonValue) -> T | None:
    """The value, if it has that shape. Other agents and clients may send anything."""
    try:
        return adapter.validate_python(value)
    except ValidationError:
        return None


def find_data(adapter: TypeAdapter[T], parts: Iterable[a2a.Part], key: str = "request_id") -> T | None:
    """The first data part that has that key and that shape."""
    for part in parts:
        data = to_json(part).get("data")
        if isinstance(data, dict) and key in data and (value := parse(adapter, data)):
            return value
    return None


def incoming(message: a2a.Message) -> Incoming:
    original = to_json(message)  # Once, as large data is slow to convert.
    data = [part.get("data") for part in cast(list[JsonObject], original.get("parts", []))]
    texts = list(map(_readable, message.parts, data))
    for index, value in enumerate(data):
        if isinstance(value, dict) and "request_id" in value:
            return Incoming("\n".join(texts), original, value, "\n".join(texts[:index] + texts[index + 1 :]))
    return Incoming("\n".join(texts), original)


def text_of(parts: Iterable[a2a.Part], separator: str = "\n") -> str:
    """Parts as a model can read them."""
    return separator.join(_readable(p, to_json(p)["data"] if p.HasField("data") else None) for p in parts)


def _readable(part: a2a.Part, data: JsonValue) -> str:
    if part.HasField("data"):
        return json.dumps(data, ensure_ascii=False)
    if part.HasField("raw") or part.HasField("url"):
        return f"[file: {' '.join(filter(None, [part.filename, part.media_type, part.url]))}]"
    return part.text


def state_name(state: int) -> str:
    return a2a.TaskState.Name(state).removeprefix("TASK_STATE_")


def to_json(message: Proto) -> JsonObject:
    return cast(JsonObject, _whole_numbers(MessageToDict(message)))


def _whole_numbers(value: JsonValue) -> JsonValue:
    """Protobuf has only floats, but order 48213 must not reach a model as 48213.0."""
    match value:
        case dict():
            return {key: _whole_numbers(item) for key, item in value.items()}
        case list():
            return [_whole_numbers(item) for item in value]
        case float() if value.is_integer() and abs(value) <= LARGEST_EXACT:
            return int(value)
        case _:
            return value


def _answer(text: str) -> a2a.Artifact:
    return a2a.Artifact(artifact_id="answer", name="answer", parts=[a2a.Part(text=text)])


def _status(task_id: str, context_id: str, status: Status) -> a2a.TaskStatus:
    wire = a2a.TaskStatus(state=_STATES[status.state])
    wire.timestamp.FromMicroseconds(round(status.at * 1_000_000))
    if status.text:
        data = [dump(REQUEST, status.request)] if status.request else []
        data += [dump(WAITING, status.waiting)] if status.waiting else []
        wire.message.CopyFrom(
            a2a.Message(
                message_id=f"{task_id}-{status.seq}",
                task_id=task_id,
                context_id=context_id,
                role=a2a.Role.ROLE_AGENT,
                parts=[a2a.Part(text=status.text), *map(data_part, data)],
            )
        )
    return wire


def _spoken(task: Task, event: Event) -> a2a.Message | None:
    match event:
        case MessageReceived():
            return ParseDict(
                {**event.message, "taskId": task.id, "contextId": task.context_id}, a2a.Message()
            )
        case StatusChanged():
            return _status(task.id, task.context_id, event.status).message
        case TextStreamed():
            return None


_STATES = {state: f"TASK_STATE_{state}" for state in State}
