"""A task's event log. Streams, pushes and the history are all read from it."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from tiny_harness.task.files import Attachment
from tiny_harness.task.requests import Request
from tiny_harness.task.states import State
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task.waiting import Waiting


@dataclass(frozen=True)
class Status:
    seq: int
    at: float
    state: State
    text: str = ""
    request: Request | None = None
    spoken: bool = False
    """The text is the agent's own words to the reporter, and not a note on its progress."""
    waiting: Waiting | None = None
    is_data: bool = False
    """The text is the JSON of a typed answer."""
    is_refusal: bool = False
    """The text is a screen's reason for ending the task, and so is meant for the user."""


@dataclass(frozen=True)
class MessageReceived:
    seq: int
    message: JsonObject
    kind: Literal["message"] = "message"


@dataclass(frozen=True)
class StatusChanged:
    seq: int
    status: Status
    metadata: JsonObject
    kind: Literal["status"] = "status"


@dataclass(frozen=True)
class TextStreamed:
    seq: int
    text: str
    append: bool
    """False replaces all the text so far."""
    last: bool = False
    kind: Literal["text"] = "text"
    is_data: bool = False


@dataclass(frozen=True)
class FileAdded:
    """To the task's artifacts."""

    seq: int
    file: Attachment
    kind: Literal["file"] = "file"


Update = StatusChanged | TextStreamed | FileAdded
Event = Annotated[MessageReceived | Update, Field(discriminator="kind")]


def in_history(event: Event) -> bool:
    """The history is the dialogue: all that the reporter said, and all that they were told."""
    if isinstance(event, StatusChanged):
        status = event.status
        return bool(status.text and (status.state.settled or status.spoken or status.waiting))
    return isinstance(event, MessageReceived)
