"""What a model reads and writes, in no provider's format. It is stored: add fields, never rename."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, JsonValue
from pydantic.dataclasses import dataclass

from tiny_harness.task.files import Attachment

JsonObject = dict[str, JsonValue]
Outcome = Literal["ok", "error", "denied", "unknown"]
Trouble = Literal["unknown", "failed", "error", "denied"]
"""What went wrong in a task or below it: a task failed, or a call had that outcome."""

COST_DIGITS = 9
"""Dollars are rounded to billionths, so that sums of floats compare as people expect."""
_MOST_TOKENS = 10**12
_MOST_DOLLARS = 1e6


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    """The whole prompt, cached or not."""
    output_tokens: int = 0
    cached_input_tokens: int = 0
    """The part of the prompt that was read from the provider's cache."""
    cache_write_tokens: int = 0
    """The part that was written to it, where the provider charges more for that."""
    cost_usd: float | None = None
    """None if it is unknown, as it is for a sum in which some tokens have no price."""
    known_cost_usd: float = 0
    """Of such a sum: what the other tokens cost."""

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def least_cost_usd(self) -> float:
        """What counts against a limit."""
        return self.known_cost_usd if self.cost_usd is None else self.cost_usd

    def __add__(self, other: "Usage") -> "Usage":
        costs = [part.cost_usd for part in (self, other) if part.total or part.cost_usd is not None]
        is_known = bool(costs) and None not in costs
        dollars = round(self.least_cost_usd + other.least_cost_usd, COST_DIGITS)
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            cost_usd=dollars if is_known else None,
            known_cost_usd=0 if is_known else dollars,
        )


def bounded(usage: Usage) -> Usage:
    """For what a server or a peer reports: no figure can give budget back, or overflow a column."""
    counts = usage.input_tokens, usage.output_tokens, usage.cached_input_tokens, usage.cache_write_tokens
    prompt, reply, read, written = (min(max(0, count), _MOST_TOKENS) for count in counts)
    read = min(read, prompt)
    cost, known = (
        min(dollars, _MOST_DOLLARS) if dollars is not None and dollars >= 0 else None
        for dollars in (usage.cost_usd, usage.known_cost_usd)
    )
    return Usage(prompt, reply, read, min(written, prompt - read), cost, known or 0)


@dataclass(frozen=True)
class Source:
    """What produced a reply."""

    provider: str
    model: str
    instructions: str
    """A digest, which changes when they do."""
    account: str = ""
    """A digest that tells apart two servers or keys that offer a model of one name."""


@dataclass(frozen=True)
class UserMessage:
    text: str
    kind: Literal["user"] = "user"
    files: tuple[Attachment, ...] = ()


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
    source: Source | None = field(default=None, compare=False)
    """The agent fills it in."""


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    name: str
    text: str
    outcome: Outcome = "ok"
    kind: Literal["result"] = "result"
    files: tuple[Attachment, ...] = ()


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


def calls_made(entries: Mapping[int, Entry]) -> list[tuple[ToolCall, ToolResult | None]]:
    """Of a task's whole transcript, by position. A call's number is its index here."""
    return [
        (call, result if isinstance(result := entries.get(place), ToolResult) else None)
        for position, entry in entries.items()
        if isinstance(entry, Reply)
        for place, call in enumerate(entry.calls, position + 1)
    ]
