"""What a wire format has to supply."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tiny_harness.agent.models.history import PromptTurn
from tiny_harness.agent.models.output import Output
from tiny_harness.agent.models.protocol import ToolSpec
from tiny_harness.agent.models.quirks import Quirk
from tiny_harness.task.transcript import JsonObject, Reply


@dataclass(frozen=True)
class Prompt:
    model: str
    instructions: str
    turns: Sequence[PromptTurn]
    tools: Sequence[ToolSpec]
    effort: str | None
    max_output_tokens: int | None
    quirks: Quirk
    output_schema: JsonObject | None


class Dialect(Protocol):
    """A module that translates to and from one API. It does no I/O of its own."""

    NAME: str
    PATH: str
    BINDS_PREFIX: bool
    """Whether the API rejects earlier reasoning once anything before it has changed."""
    QUIRKS: Quirk
    """What is allowed for from the first request, without waiting for a server to object."""

    def write(self, prompt: Prompt) -> dict[str, object]: ...

    async def read(self, events: AsyncIterator[JsonObject], output: Output) -> Reply:
        """Reads up to the reply's last event. The reply's `opaque` comes back as that turn's `kept`."""
        ...


def without_empty(fields: dict[str, object]) -> dict[str, object]:
    """An unset option is left out: servers differ on whether they take null or an empty list."""
    return {key: value for key, value in fields.items() if value or value is False}
