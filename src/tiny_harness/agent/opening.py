"""Putting an agent together from its settings."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import anyio.to_thread

from tiny_harness.agent.agent import Agent
from tiny_harness.agent.answer_type import load_answer_type
from tiny_harness.agent.builtins import builtin_tools, peer_tool_name
from tiny_harness.agent.commands import Commands
from tiny_harness.agent.models import open_models
from tiny_harness.agent.models.protocol import Model
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.screens.screen import Screen
from tiny_harness.agent.tools.functions import Function
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings
from tiny_harness.peers.peer import Peer
from tiny_harness.store.store import Store
from tiny_harness.telemetry.spans import Tracing


@asynccontextmanager
async def open_agent(
    settings: Settings,
    store: Store,
    *,
    url: str,
    model: Model | None,
    tools: Sequence[Function],
    plugins: Sequence[Plugin],
    commands: Commands,
    on_answer: Screen | None,
    takes_pushes: Callable[[], bool],
    stopping: anyio.Event,
) -> AsyncGenerator[Agent]:
    """Launches its MCP servers, and stops them on leaving. Leave it in the task that entered it."""
    async with AsyncExitStack() as stack:
        peers = {peer_tool_name(entry.id): Peer(entry, settings) for entry in settings.agents}
        for peer in peers.values():
            await stack.enter_async_context(peer.http)
        reserved = [*(spec.name for spec in builtin_tools(settings)), *peers]
        yield Agent(
            settings=settings,
            store=store,
            toolbox=await stack.enter_async_context(open_toolbox(settings, tools, plugins, reserved)),
            models=await stack.enter_async_context(open_models(settings, model)),
            commands=commands,
            answer_type=await anyio.to_thread.run_sync(load_answer_type, settings),
            peers=peers,
            url=url,
            takes_pushes=takes_pushes,
            on_answer=on_answer,
            tracing=Tracing(settings),
            stopping=stopping,
        )
