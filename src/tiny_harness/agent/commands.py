"""Slash commands: a message that opens a task with one is answered without the model."""

import copy
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from tiny_harness.concurrency import FairSlots, Threads
from tiny_harness.config import Settings
from tiny_harness.config.models import PYTHON
from tiny_harness.errors import ConfigError
from tiny_harness.task.people import Participant
from tiny_harness.task.task import Conversation, Task

_AT_ONCE = 32
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_BUILT_IN = {
    "/help": "List the commands.",
    "/status": "Show the agent and this conversation's model.",
    "/model": "Show the models, or choose one for this conversation: /model NAME",
    "/effort": "Show or choose this conversation's reasoning effort: /effort LEVEL",
}


@dataclass(frozen=True)
class CommandCall:
    arguments: str
    """The text after the command's name."""
    participant: str | None
    context_id: str
    user: Participant | None = None


@dataclass(frozen=True)
class Command:
    """`/name`, answered by `run`. After a crash it may run again, so leave one-time effects to tools."""

    name: str
    description: str
    run: Callable[[CommandCall], str | Awaitable[str]]


class Commands:
    def __init__(self, settings: Settings, own: Iterable[Command], *, built_in: bool) -> None:
        self._settings = settings
        self._slots, self._threads = FairSlots(_AT_ONCE), Threads(_AT_ONCE, settings.tools.timeout)
        self._own: dict[str, Command] = {}
        for command in own:
            name = "/" + command.name.removeprefix("/")
            if name in self._own or not re.fullmatch(r"/[\w-]+", name):
                raise ConfigError(f'{settings.label}: the command "{name}" needs a one-word name of its own.')
            self._own[name] = command
        kept = {name: text for name, text in _BUILT_IN.items() if name[1:] in settings.agent.commands}
        self.descriptions = (kept if built_in else {}) | {n: c.description for n, c in self._own.items()}

    def in_force(self, chosen: Conversation) -> tuple[str | None, str | None]:
        """The model and effort that were chosen. A choice lapses when its command is turned off."""
        kept = self._settings.agent.commands
        return chosen.model if "model" in kept else None, chosen.effort if "effort" in kept else None

    async def run(self, task: Task, chosen: Conversation) -> str:
        """Answer the first message in the inbox. A choice changes `chosen`: store it."""
        name, *rest = task.inbox[0].text.split(maxsplit=1)
        argument = "".join(rest).strip()
        if command := self._own.get(name):
            call = CommandCall(argument, task.reporter or None, task.context_id, copy.deepcopy(task.user))
            async with self._slots.one_for(task.user_id):
                return str(await self._threads.run(partial(command.run, call)) or "Done.")
        table = self._settings.model_tables[0]
        if name == "/help":
            return "\n".join(f"- {name}: {description}" for name, description in self.descriptions.items())
        if table.default_model == PYTHON:
            if name == "/status":
                return f"{self._settings.name} is running on a model written in Python."
            return "This agent's model is written in Python and offers no choice."
        models = list(dict.fromkeys([table.default_model, *table.models]))
        if name == "/model" and argument in models:
            chosen.model = argument
        elif name == "/effort" and argument.lower() in (*_EFFORTS, "default"):
            chosen.effort = None if argument.lower() == "default" else argument.lower()
        elif argument and name != "/status":
            offered = models if name == "/model" else [*_EFFORTS, "default"]
            return f'"{argument:.100}" is not offered. Choose from: {", ".join(offered)}.'
        model, effort = self.in_force(chosen)
        model = model if model in models else table.default_model
        effort = effort or table.reasoning_effort or "default"
        return {
            "/status": f"{self._settings.name} is running. Model: {model}. Effort: {effort}.",
            "/model": f"Model: {model}. Offered: {', '.join(models)}.",
            "/effort": f"Effort: {effort}.",
        }[name]
