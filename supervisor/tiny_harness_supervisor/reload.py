"""SIGHUP: validate the files, stop the agents that changed, start their new versions."""

from collections.abc import Sequence
from pathlib import Path

import anyio.to_thread

from tiny_harness.agent.plugins.loading import load_plugins
from tiny_harness.config import Settings
from tiny_harness.config.imports import import_function, import_object
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.telemetry.logs import get_logger
from tiny_harness_supervisor.agents import Agent, Agents
from tiny_harness_supervisor.announce import warn_of_mistakes
from tiny_harness_supervisor.bases import bases_of, require_same_roles
from tiny_harness_supervisor.failures import log_failure
from tiny_harness_supervisor.plan import Plan, key_name, shared_settings
from tiny_harness_supervisor.tree import ComponentFailed

_PLUGIN_FILES = ("*.json", "*/*.md", "skills/*/SKILL.md")

_log = get_logger(__name__)


class Reloader:
    def __init__(self, plan: Plan, files: Sequence[Settings], bind: str, agents: Agents) -> None:
        self._plan = plan
        self._agents = agents
        self._bind = bind
        self._shared, self._bases = shared_settings(files[0]), bases_of(files)
        self._versions = {settings.agent.id: _version(settings) for settings in plan.place(files, bind)}

    async def reload(self) -> None:
        """Agents that did not change keep serving throughout. No mistake in a file ends the process."""
        try:
            wanted, versions = await anyio.to_thread.run_sync(self._validate, abandon_on_cancel=True)
        except (HarnessError, OSError) as error:
            _log.error("reload refused, nothing changed: %s", error)
            return
        old = dict(self._agents.by_id)
        kept = {
            agent_id
            for agent_id, agent in old.items()
            if versions.get(agent_id) == self._versions[agent_id] and agent.is_running
        }
        await self._agents.stop([agent for agent_id, agent in old.items() if agent_id not in kept])
        for agent_id in old.keys() - wanted.keys():
            del self._agents.by_id[agent_id]

        launched = {i: self._agents.launch(settings) for i, settings in wanted.items() if i not in kept}
        failed = [agent_id for agent_id, agent in launched.items() if not await _comes_up(agent)]
        for agent_id in failed:
            await self._agents.stop([self._agents.by_id.pop(agent_id)])
            if previous := old.get(agent_id):
                _log.warning("starting %s again with its previous settings", agent_id)
                versions[agent_id] = self._versions[agent_id]
                await _comes_up(self._agents.launch(previous.settings))
        for agent_id, agent in old.items():
            successor = self._agents.by_id.get(agent_id)
            if successor is None or _queue(successor.settings) != _queue(agent.settings):
                await self._retire(agent.settings)
        self._versions, self._bases = versions, bases_of([*wanted.values()])
        self._agents.by_id = {i: self._agents.by_id[i] for i in wanted if i in self._agents.by_id}
        warn_of_mistakes(self._plan, list(wanted.values()))

        outcomes = {
            "restarted": [i for i in launched if i in old and i not in failed],
            "added": [i for i in launched if i not in old and i not in failed],
            "removed": [i for i in old if i not in wanted],
            "failed": failed,
        }
        summary = "; ".join(f"{what} {', '.join(ids)}" for what, ids in outcomes.items() if ids)
        _log.info("reloaded: %s", summary or "no change")

    async def _retire(self, settings: Settings) -> None:
        """Delete the schedules on a queue that this process no longer works on."""
        from tiny_harness.operations.schedules import delete_schedules

        try:
            if self._plan.worker or settings.embedded:
                await delete_schedules(settings)
        except HarnessError as error:
            _log.error(
                "the schedules of %s are left, so run `schedules delete` with its old file: %s",
                settings.agent.id,
                error,
            )

    def _validate(self) -> tuple[dict[str, Settings], dict[str, object]]:
        loaded = self._plan.load()
        require_same_roles([agent.settings for agent in self._agents.by_id.values()], self._bases, loaded)
        shared = shared_settings(loaded[0])
        if changed := sorted(
            key for key in shared | self._shared if shared.get(key) != self._shared.get(key)
        ):
            names = ", ".join(map(key_name, changed))
            raise ConfigError(f"{names} can only change with a restart. Restart, or undo that edit.")
        wanted = {settings.agent.id: settings for settings in self._plan.place(loaded, self._bind)}
        for settings in loaded:
            for name in _python_objects(settings):
                import_object(name)  # Now, because a broken file would also break the previous settings.
            for name in _functions_of_a_call(settings):
                import_function(name, takes="a ToolUse")
            load_plugins(settings)
        return wanted, {agent_id: _version(settings) for agent_id, settings in wanted.items()}


async def _comes_up(agent: Agent) -> bool:
    try:
        await agent.component.ready()
    except ComponentFailed as failure:
        log_failure(failure)
        return False
    return True


def _queue(settings: Settings) -> tuple[str, str]:
    return settings.temporal.namespace, settings.task_queue


def _python_objects(settings: Settings) -> list[str]:
    factories = (entry.model and entry.model.factory for entry in (settings, *settings.fallback))
    return [
        *settings.tools.python,
        *settings.python_plugins,
        *filter(None, [*factories, settings.agent.output]),
        *_functions_of_a_call(settings),
    ]


def _functions_of_a_call(settings: Settings) -> list[str]:
    optional = [
        *(rule.when for rule in settings.tools.approval),
        *(server.token_from for server in settings.mcp.values()),
    ]
    return [*settings.tools.verify.values(), *filter(None, optional)]


def _version(settings: Settings) -> object:
    """Everything that an agent reads when it starts. It is restarted when this differs."""
    places = (name.rpartition(":")[0] for name in _python_objects(settings))
    files = [Path(place) for place in places if place.endswith(".py")]
    files += [
        file for folder in settings.plugin_folders for glob in _PLUGIN_FILES for file in folder.glob(glob)
    ]
    files += [Path(settings.agent.output)] if settings.agent.output else []  # It may be a schema's file.
    files += [] if settings.embedded else settings.temporal.tls_files.values()
    contents = {file: file.read_bytes() for file in files if file.is_file()}
    return settings.model_dump(), settings.instructions, settings.secrets(), contents
