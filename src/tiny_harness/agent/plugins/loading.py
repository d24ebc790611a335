"""The plugins in Python that a file names, and the screens of a list of plugins."""

from collections.abc import Sequence
from typing import Literal

from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.screens.screen import Screen
from tiny_harness.config.imports import import_object, takes_one_argument
from tiny_harness.config.settings import Settings
from tiny_harness.errors import ConfigError

_SUBJECTS = {"on_message": "The message", "on_answer": "The answer"}


def load_plugins(settings: Settings) -> list[Plugin]:
    """It blocks while the user's code is imported."""
    plugins: list[Plugin] = []
    problems: list[str] = []
    for reference in settings.python_plugins:
        try:
            if not isinstance(plugin := import_object(reference), Plugin):
                raise ConfigError(
                    f'{reference} is not a Plugin. Make one with tiny_harness.Plugin("name", ...).'
                )
            plugins.append(plugin)
        except ConfigError as error:
            problems += [f"{settings.label_of('plugins')}: plugins: {problem}" for problem in error.problems]
    if problems:
        raise ConfigError(*problems)
    for direction in ("on_message", "on_answer"):
        screen_of(settings, plugins, direction)  # So that `check` and a reload find a screen that cannot run.
    return plugins


def screen_of(
    settings: Settings, plugins: Sequence[Plugin], direction: Literal["on_message", "on_answer"]
) -> Screen | None:
    found = ((p.name, p.on_message if direction == "on_message" else p.on_answer) for p in plugins)
    hooks = [(name, hook) for name, hook in found if hook is not None]
    for name, hook in hooks:
        if not takes_one_argument(hook):
            raise ConfigError(
                f"{settings.label}: {direction} of the plugin {name} must take one argument, a Said."
            )
    return Screen(hooks, _SUBJECTS[direction], settings.tools.timeout) if hooks else None
