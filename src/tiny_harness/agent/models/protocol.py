"""What a model is: an async function from a request to a reply."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from tiny_harness.task.people import Participant
from tiny_harness.task.transcript import JsonObject, Message, Reply


@dataclass(frozen=True)
class ToolSpec:
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: JsonObject


@dataclass(frozen=True)
class ModelRequest:
    instructions: str
    messages: Sequence[Message]
    """Begins with a user message. Every call is followed by its result, in the order of the calls."""
    tools: Sequence[ToolSpec]
    emit: Callable[[str], None]
    """Call it with each piece of the reply's text to stream it. The reply still carries the whole text."""
    model: str | None = None
    """The conversation's `/model` choice, if it made one."""
    effort: str | None = None
    """The conversation's `/effort` choice, if it made one."""
    user: Participant | None = None
    """The person for whom the task works."""
    task_id: str | None = None
    output_schema: JsonObject | None = None
    """With `[agent] output`: the JSON Schema that an answer's text must fit. The instructions have it too."""


Model = Callable[[ModelRequest], Awaitable[Reply]]


class ModelError(Exception):
    """A model call failed. Unless it is `retryable`, the task fails with this message."""

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after


class ContextTooLong(ModelError):
    """The prompt does not fit the model's window. The transcript is compacted and the call made again."""
