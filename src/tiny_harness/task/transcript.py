"""What a model reads and writes, in no provider's format. It is stored: add fields, never rename."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue
from pydantic.dataclasses import dataclass

JsonObject = dict[str, JsonValue]
Outcome = Literal["ok", "error", "denied", "unknown"]


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    """The whole prompt, cached or not."""
    output_tokens: int = 0

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens)


@dataclass(frozen=True)
class UserMessage:
    text: str
    kind: Literal["user"] = "user"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str = "{}"
    """JSON text exactly as the model wrote it, so it may be invalid."""
    id: str = ""
    """Filled in before the call is stored, if the model gave none or repeated one."""
    opaque: JsonObject | None = None
    """What the provider attached to this call and wants back unchanged."""


@dataclass(frozen=True)
class Reply:
    """One turn of the model: an answer, or tool calls with optional interim text."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    stop: Literal["done", "cut_off", "refused"] = "done"
    opaque: JsonObject | None = None
    """Reasoning items or thinking blocks, under the name of the API that wants them back unchanged."""
    kind: Literal["reply"] = "reply"


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    name: str
    text: str
    outcome: Outcome = "ok"
    kind: Literal["result"] = "result"


Message = Annotated[UserMessage | Reply | ToolResult, Field(discriminator="kind")]


@dataclass(frozen=True)
class Summary:
    """Stands for everything before it in the conversation. `kept` repeats the newest messages in full."""

    text: str
    kept: tuple[Message, ...] = ()
    left_out: dict[str, int] = Field(default_factory=dict[str, int])
    """Earlier tasks that it does not cover to their end, each with the position where the rest begins."""
    kind: Literal["summary"] = "summary"


Entry = Annotated[UserMessage | Reply | ToolResult | Summary, Field(discriminator="kind")]
