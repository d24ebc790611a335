"""Our values as A2A messages, and back."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from a2a import types as a2a
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message as Proto
from pydantic import JsonValue, TypeAdapter, ValidationError

from tiny_harness.task.budget import Lineage
from tiny_harness.task.details import details, without_details
from tiny_harness.task.events import Event, FileAdded, MessageReceived, Status, StatusChanged, TextStreamed
from tiny_harness.task.files import Attachment, File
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
FILE_KEY = "tiny-harness/file"
PARTICIPANT_HEADER = "X-Participant-Id"
PUSH_TOKEN_HEADER = "X-A2A-Notification-Token"

REQUEST, RESPONSE, LINEAGE = TypeAdapter(Request), TypeAdapter(Response), TypeAdapter(Lineage)
USER, WAITING = TypeAdapter(Participant), TypeAdapter(Waiting)


def task_to_wire(snapshot: Snapshot) -> a2a.Task:
    task, text = snapshot.task, snapshot.text
    return a2a.Task(
        id=task.id,
        context_id=task.context_id,
        status=_status(task.id, task.context_id, task.status),
        artifacts=[
            *([_answer(text, is_data=task.status.is_data)] if text else []),
            *(_artifact(snapshot.url, task, file) for file in task.artifacts),
        ],
        history=[message for event in snapshot.history if (message := _spoken(snapshot.url, task, event))],
        metadata=details(task) if snapshot.has_details else without_details(details(task)),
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
        artifact=_answer(event.text, is_data=event.is_data),
        append=event.append,
        last_chunk=event.last,
    )


def file_to_wire(url: str, task: Task, event: FileAdded) -> a2a.TaskArtifactUpdateEvent:
    artifact = _artifact(url, task, event.file)
    return a2a.TaskArtifactUpdateEvent(
        task_id=task.id, context_id=task.context_id, artifact=artifact, last_chunk=True
    )


def file_url(agent_url: str, task_id: str, file_id: str) -> str:
    return f"{agent_url}/tasks/{task_id}/files/{file_id}"


def file_part(file: Attachment, url: str = "") -> a2a.Part:
    """With its bytes if it has them, or as the link that it is, or else as the `url` of our stored copy."""
    part = a2a.Part(filename=file.name, media_type=file.media_type)
    if file.data is not None:
        part.raw = file.data
    elif file.url:
        part.url = file.url
    else:
        part.url = url
        ParseDict({FILE_KEY: {"id": file.id, "size": file.size}}, part.metadata)
    return part


def upload_part(file: File) -> a2a.Part:
    return a2a.Part(raw=file.data, filename=file.name, media_type=file.media_type)


def is_file(part: a2a.Part) -> bool:
    return part.WhichOneof("content") in ("raw", "url")


def stored_id(part: a2a.Part) -> str | None:
    """Of a file that one of our agents has stored."""
    match to_json(part.metadata).get(FILE_KEY) if part.HasField("url") else None:
        case {"id": str(file_id)} if file_id.isascii() and file_id.isalnum():
            return file_id
        case _:
            return None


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


def incoming(message: a2a.Message, files: Sequence[Attachment] = ()) -> Incoming:
    """`files` have been taken out of the message. The history lists them after its other parts."""
    original = to_json(message)  # Once, as large data is slow to convert.
    parts = cast(list[JsonObject], original.get("parts", []))
    data = [part.get("data") for part in parts]
    texts = list(map(_readable, message.parts, data))
    original["parts"] = [*parts, *(to_json(file_part(replace(file, data=None))) for file in files)]
    for index, value in enumerate(data):
        if isinstance(value, dict) and "request_id" in value:
            beside = "\n".join(texts[:index] + texts[index + 1 :])
            return Incoming("\n".join(texts), original, value, beside, tuple(files))
    return Incoming("\n".join(texts), original, files=tuple(files))


def text_of(parts: Iterable[a2a.Part], separator: str = "\n") -> str:
    """Parts as a model can read them."""
    return separator.join(_readable(p, to_json(p)["data"] if p.HasField("data") else None) for p in parts)


def _readable(part: a2a.Part, data: JsonValue) -> str:
    if part.HasField("data"):
        return json.dumps(data, ensure_ascii=False)
    if is_file(part):
        link = "" if stored_id(part) else part.url  # Only its own caller could open a stored one.
        return f"[file: {' '.join(filter(None, [part.filename, part.media_type, link]))}]"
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


def _answer(text: str, *, is_data: bool) -> a2a.Artifact:
    part = data_part(json.loads(text)) if is_data else a2a.Part(text=text)
    return a2a.Artifact(artifact_id="answer", name="answer", parts=[part])


def _artifact(url: str, task: Task, file: Attachment) -> a2a.Artifact:
    part = file_part(file, file_url(url, task.id, file.id))
    return a2a.Artifact(artifact_id=file.id, name=file.name, parts=[part])


def _status(task_id: str, context_id: str, status: Status) -> a2a.TaskStatus:
    wire = a2a.TaskStatus(state=_STATES[status.state])
    wire.timestamp.FromMicroseconds(round(status.at * 1_000_000))
    if status.text:
        data: list[JsonValue] = [dump(REQUEST, status.request)] if status.request else []
        data += [dump(WAITING, status.waiting)] if status.waiting else []
        data += [json.loads(status.text)] if status.is_data else []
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


def _spoken(url: str, task: Task, event: Event) -> a2a.Message | None:
    match event:
        case MessageReceived():
            message = ParseDict(
                {**event.message, "taskId": task.id, "contextId": task.context_id}, a2a.Message()
            )
            for part in message.parts:
                if file_id := stored_id(part):
                    part.url = file_url(url, task.id, file_id)
            return message
        case StatusChanged():
            return _status(task.id, task.context_id, event.status).message
        case TextStreamed() | FileAdded():
            return None


_STATES = {state: f"TASK_STATE_{state}" for state in State}
