"""The agents that run in this process, so that they can find each other and cannot clash."""

import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError


@dataclass(frozen=True)
class _Running:
    settings: Settings
    url: str


_running: dict[str, _Running] = {}


def clash(one: Settings, other: Settings) -> str | None:
    """Why these two cannot run in one process."""
    both = f"{one.label} and {other.label} both"
    if one.agent.id == other.agent.id:
        return f'{both} have the agent id "{one.agent.id}". Give each its own [agent] id.'
    if (one.temporal.namespace, one.task_queue) == (other.temporal.namespace, other.task_queue):
        return (
            f'{both} use the task queue "{one.task_queue}" in namespace "{one.temporal.namespace}". '
            "Give each its own."
        )
    return None


@contextmanager
def register(settings: Settings, url: str) -> Generator[None]:
    agent_id = settings.agent.id
    for other in _running.values():
        if problem := clash(other.settings, settings):
            raise ConfigError(problem)
    _running[agent_id] = _Running(settings, url)
    try:
        yield
    finally:
        del _running[agent_id]


def url_of(agent_id: str) -> str | None:
    return other.url if (other := _running.get(agent_id)) else None


def settings_of(agent_id: str) -> Settings | None:
    return other.settings if (other := _running.get(agent_id)) else None


def receiver_of_push(url: str) -> Settings | None:
    """The agent whose push route that is."""
    route = r"/a2a/push/[0-9a-f-]+\.\d+"
    return next((n.settings for n in _running.values() if re.fullmatch(re.escape(n.url) + route, url)), None)
