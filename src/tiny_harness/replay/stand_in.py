"""An agent for replays. It has a throwaway store, and no Temporal, routes or peers."""

import tempfile
from collections.abc import AsyncGenerator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import anyio.to_thread

from tiny_harness.agent.agent import Agent
from tiny_harness.agent.commands import Commands
from tiny_harness.agent.models.protocol import Model
from tiny_harness.agent.opening import open_agent
from tiny_harness.agent.plugins.loading import load_plugins, screen_of
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.tools.functions import Function
from tiny_harness.config import Settings
from tiny_harness.config.files import bases_among
from tiny_harness.errors import ConfigError
from tiny_harness.store.store import open_store
from tiny_harness.telemetry.redaction import add_secrets
from tiny_harness.web.card import build_card

_UNUSED_TABLES = (": [temporal]", ": [approvals]", ": [[agents]]", ": [server]", ": [o11y]", ": [card")


@asynccontextmanager
async def open_stand_in(
    settings: Settings,
    model: Model | None = None,
    tools: Sequence[Function] = (),
    plugins: Sequence[Plugin] = (),
) -> AsyncGenerator[Agent]:
    """Its MCP servers run, with a new state folder, so that the model is shown today's tools."""
    add_secrets(settings.secrets())
    with tempfile.TemporaryDirectory(prefix="tiny-harness-") as folder:
        apart = {
            "state_dir": Path(folder),
            "store": None,
            "budget": {"daily_cost_per_user": None},
            "fallback": None,  # Its pass would be taken for the model's.
        }
        settings = settings.replace(apart)
        missing = settings.missing_secrets()
        if problems := [each for each in missing if not any(table in each for table in _UNUSED_TABLES)]:
            raise ConfigError(*problems)
        plugins = [*plugins, *await anyio.to_thread.run_sync(load_plugins, settings)]
        siblings = await anyio.to_thread.run_sync(_siblings, settings)
        async with (
            open_store(settings) as store,
            open_agent(
                settings,
                store,
                url=settings.base_url,
                model=model,
                tools=tools,
                plugins=plugins,
                commands=Commands(settings, (), built_in=False),
                on_answer=screen_of(settings, plugins, "on_answer"),
                takes_pushes=lambda: False,
                stopping=anyio.Event(),
            ) as agent,
        ):
            for peer in agent.peers.values():
                sibling = siblings.get(peer.id)
                peer.describe_by(sibling and build_card(sibling, ""))
            yield agent


def _siblings(settings: Settings) -> dict[str, Settings]:
    """The files beside the agent's, for what its peers' cards would say."""
    found: dict[str, Settings] = {}
    paths = [*settings.source.parent.glob("[!.]*.toml")] if settings.source and settings.agents else []
    for path in {*paths} - bases_among(paths).keys():
        with suppress(ConfigError):
            sibling = Settings.load(path, require_secrets=False)
            found[sibling.agent.id] = sibling
    return found
