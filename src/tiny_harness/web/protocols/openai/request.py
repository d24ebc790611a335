"""A request for a chat completion. Fields that only tune a model, such as `temperature`, are not read."""

import hashlib
import mimetypes
from typing import Annotated, Literal, NamedTuple

from a2a import types as a2a
from anyio.to_thread import run_sync
from pydantic import BaseModel, BeforeValidator, JsonValue

from tiny_harness import wire
from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols.common import Content, digest
from tiny_harness.web.protocols.files import from_base64, from_url
from tiny_harness.web.state import RequestContext


class BadField(Refusal):
    def __init__(self, param: str, code: str, message: str, status: int = 400) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class ImageUrl(BaseModel):
    url: str


class FileData(BaseModel):
    file_data: str | None = None
    filename: str | None = None


class Part(BaseModel):
    type: str
    text: str = ""
    image_url: ImageUrl | None = None
    file: FileData | None = None

    def converted(self, caller: RequestContext) -> a2a.Part | None:
        if self.image_url:
            part = from_url(caller, self.image_url.url)
            # A link need not end like a picture.
            part.media_type = part.media_type or mimetypes.guess_type(part.url)[0] or "image/jpeg"
            return part
        if self.file and self.file.file_data:
            return from_base64(caller, self.file.file_data, self.file.filename or "")
        return a2a.Part(text=self.text) if self.type == "text" else None


def _as_parts(content: JsonValue) -> JsonValue:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if part.text)

    async def read(self, caller: RequestContext) -> tuple["Line", list[a2a.Part | None]]:
        """With its parts, where None is one that we cannot take."""
        parts = [part.converted(caller) for part in self.content]
        files = [part for part in parts if part and wire.is_file(part)] if self.role == "user" else []
        marks = [await run_sync(_file_digest, part) for part in files]
        return Line(self.role, self.text, text_digest(" ".join([self.text, *marks]))), parts


class Line(NamedTuple):
    """A message of the history, without the bytes of its files."""

    role: str
    text: str
    digest: str


def _file_digest(part: a2a.Part) -> str:
    return hashlib.sha256(part.raw or part.url.encode()).hexdigest()


def text_digest(text: str) -> str:
    """Front ends trim the text that they keep."""
    return digest(text.split())


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    type: str


class ChatRequest(BaseModel):
    model: str
    messages: list[Message]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    tools: JsonValue = None
    functions: JsonValue = None
    response_format: ResponseFormat | None = None

    def refuse_unsupported(self, *, is_typed: bool) -> None:
        for name, given in ("tools", self.tools), ("functions", self.functions):
            if given:
                message = f"This agent runs its own tools, and cannot call yours. Leave `{name}` out."
                raise BadField(name, "unsupported_parameter", message)
        if self.n not in (None, 1):
            raise BadField("n", "unsupported_value", "An agent gives one answer. Leave `n` out.")
        if self.response_format and self.response_format.type != "text" and not is_typed:
            message = "This agent answers in text. Leave `response_format` out."
            raise BadField("response_format", "unsupported_value", message)

    def split(self) -> tuple[list[Message], list[Message]]:
        """The dialogue up to the assistant's last message, and what the user has said since.

        System messages are left out: an agent's instructions are not the caller's to set.
        """
        dialogue = [
            m for m in self.messages if m.role == "user" or (m.role == "assistant" and m.text.strip())
        ]
        end = max((at + 1 for at, message in enumerate(dialogue) if message.role == "assistant"), default=0)
        if end == len(dialogue):
            raise BadField("messages", "invalid_value", "The last message must be the user's.")
        return dialogue[:end], dialogue[end:]


async def read_new(caller: RequestContext, messages: list[Message]) -> tuple[list[Line], list[Content]]:
    read = [await message.read(caller) for message in messages]
    if any(part is None for _, parts in read for part in parts):
        message = "A part is not supported. Send `text`, `image_url`, or `file` with its `file_data`."
        raise BadField("messages", "unsupported_value", message)
    return [line for line, _ in read], [[part for part in parts if part is not None] for _, parts in read]
