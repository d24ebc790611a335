"""One tool, one use of it, and the ways in which a use can fail."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tiny_harness.agent.tools.returned import Returned
from tiny_harness.config.approvals import ApprovalRule
from tiny_harness.task.files import File
from tiny_harness.task.people import Participant
from tiny_harness.task.transcript import JsonObject


@dataclass(frozen=True)
class ToolUse:
    """One call of a tool. Hooks receive it, and so does a Python tool's parameter of this type."""

    name: str
    arguments: JsonObject
    task_id: str
    context_id: str
    participant: str | None
    idempotency_key: str
    """The same on every attempt at this call, also after a restart."""
    user: Participant | None = None
    """The person for whom the whole chain of agents works. None if they are anonymous."""
    callback_url: str | None = field(default=None, repr=False)
    """Where the result of a deferred tool is to be posted. It is a secret."""
    state_dir: Path = field(default=Path(), repr=False)
    """The agent's state folder. The data of its plugins is in `plugins/<agent id>/<plugin name>` there."""
    files: Mapping[str, File] = field(default_factory=dict[str, File])
    """The files that the arguments name, each under the text that names it."""


@dataclass(frozen=True)
class Rule:
    settings: ApprovalRule
    when: Callable[[ToolUse], object] | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: JsonObject
    """The schema as the tool gave it, to validate against. Models get a portable copy."""
    call: Callable[[ToolUse], Awaitable[Returned]]
    source: str | None = None
    """The MCP server or the plugin that provides it."""
    idempotent: bool = False
    bound: Mapping[str, str] = field(default_factory=dict[str, str])
    """Its parameters that are filled in, each with the source of its value."""
    trusted: bool = False
    """Its results are the operator's own instructions (a skill), so they are not marked as data."""
    blocking: bool = False
    """It needs a thread."""
    takes_files: bool = False

    rules: tuple[Rule, ...] = ()
    """The approval rules that name it, in order."""
    check: Callable[[ToolUse], object] | None = None
    """Finds out whether a call took effect."""
    deferred_seconds: float | None = None
    stopped: Callable[[ToolUse], Awaitable[None]] | None = None
    """Returns once a call that we gave up on is no longer running in this process or a child of it."""

    @property
    def qualified_name(self) -> str:
        return f"{self.source}.{self.name}" if self.source else self.name

    def matches(self, pattern: str) -> bool:
        return fnmatchcase(self.name, pattern) or fnmatchcase(self.qualified_name, pattern)


class ToolError(Exception):
    """The call failed. The model reads this message, so say what it can do instead."""


class ToolDenied(ToolError):
    """A hook vetoed the call, and the tool did not run."""


class BadResult(ToolError):
    """The tool ran to its end, but what it returned cannot be used."""


class OutcomeUnknown(ToolError):
    """The call may have had its effect, and nobody can tell. A Python tool raises this to say so."""


class ToolUnavailable(ToolError):
    """The call was never sent, so it is safe to try again."""
