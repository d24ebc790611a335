"""A plugin written in code."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tiny_harness.agent.screens.screen import Hook
from tiny_harness.agent.tools.tool import ToolUse

if TYPE_CHECKING:
    from tiny_harness.agent.commands import Command

HookResult = str | Awaitable[str | None] | None


@dataclass(frozen=True)
class Plugin:
    """Instructions, tools, slash commands and hooks that belong together. Callables may be sync or async."""

    name: str
    instructions: str = ""
    tools: Sequence[Callable[..., object]] = ()
    commands: Sequence["Command"] = ()
    before_tool: Callable[[ToolUse], HookResult] | None = None
    """Returns None to let a call pass, or the reason to veto it. If it raises, the tool does not run."""
    after_tool: Callable[[ToolUse, str], HookResult] | None = None
    """Gets a successful call's result. Returns None to keep it, or the text to put in its place."""
    on_message: Hook | None = None
    """Screens what a person says, before it is stored. Returns None or the text to use, or raises Refused."""
    on_answer: Hook | None = None
    """The same, for all that the agent says. With it, an answer is not streamed."""
