"""The flags with which the operator's commands name the agents."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.cli import flags

if TYPE_CHECKING:
    from tiny_harness.config import Settings
    from tiny_harness.operations.fleet import Fleet


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Target:
    config: Annotated[Path, Parameter(help="The agent's file, or a folder of agent files.")]
    agent: Annotated[str | None, Parameter(help="One agent's id, when --config is a folder.")] = None
    state_dir: flags.StateDir = None

    def fleet(self) -> "AbstractAsyncContextManager[Fleet]":
        from tiny_harness.operations.fleet import open_fleet

        return open_fleet(self._agents(), self.agent)

    def settings(self) -> "Settings":
        """For a command that works on one agent."""
        agents = self._agents()
        if self.agent is None and len(agents) > 1:
            raise self._say_which(agents)
        return next(each for each in agents if self.agent in (None, each.agent.id))

    def _agents(self) -> list["Settings"]:
        from tiny_harness.telemetry.redaction import add_secrets
        from tiny_harness_supervisor.plan import load_for_operator

        agents = load_for_operator(self.config, flags.overrides(self.state_dir))
        if self.agent not in (None, *(settings.agent.id for settings in agents)):
            raise self._say_which(agents)
        add_secrets(secret for settings in agents for secret in settings.secrets())
        return agents

    def _say_which(self, agents: list["Settings"]) -> ConfigError:
        ids = ", ".join(settings.agent.id for settings in agents)
        return ConfigError(f"Say which agent of {self.config} with --agent. It has: {ids}.")
