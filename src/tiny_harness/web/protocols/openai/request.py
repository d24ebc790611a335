"""A request for a chat completion. Fields that only tune a model, such as `temperature`, are not read."""

from typing import Annotated, Literal

from a2a import types as a2a
from pydantic import BaseModel, BeforeValidator, JsonValue

from tiny_harness.web.limits import Refusal
from tiny_harness.web.protocols.common import Content, digest


class BadField(Refusal):
    def __init__(self, param: str, code: str, message: str, status: int = 400) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class Part(BaseModel):
    type: str
    text: str = ""

    def converted(self) -> a2a.Part:
        if self.type == "text":
            return a2a.Part(text=self.text)
        raise BadField("messages", "unsupported_value", f"A part of type {self.type:.100} is not supported.")


def _as_parts(content: JsonValue) -> JsonValue:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if part.text)

    @property
    def digest(self) -> str:
        return text_digest(self.text)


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

    def refuse_unsupported(self) -> None:
        for name, given in ("tools", self.tools), ("functions", self.functions):
            if given:
                message = f"This agent runs its own tools, and cannot call yours. Leave `{name}` out."
                raise BadField(name, "unsupported_parameter", message)
        if self.n not in (None, 1):
            raise BadField("n", "unsupported_value", "An agent gives one answer. Leave `n` out.")
        if self.response_format and self.response_format.type != "text":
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


def content_of(messages: list[Message]) -> Content:
    return [part.converted() for message in messages for part in message.content]
