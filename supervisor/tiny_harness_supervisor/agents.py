"""The agents of the process, each a component of the tree."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp

from tiny_harness.config import Settings
from tiny_harness.durable.connection import Client, connect
from tiny_harness.harness import Harness
from tiny_harness_supervisor.plan import Plan
from tiny_harness_supervisor.tree import Component, Tree

# On top of [server] stop_timeout, which is for running calls: time to close MCP servers and the store.
_CLOSING_SECONDS = 15


@dataclass(frozen=True)
class Agent:
    settings: Settings
    harness: Harness
    app: ASGIApp
    component: Component
    path: str

    @property
    def is_running(self) -> bool:
        return not self.component.ended.is_set()

    async def check_health(self) -> str | None:
        return await self.harness.check_health() if self.is_running else "not running"


class Agents:
    def __init__(self, tree: Tree, plan: Plan) -> None:
        self._tree = tree
        self.plan = plan
        self.by_id: dict[str, Agent] = {}
        self.http: Component | None = None  # Agents that a reload adds still have to stop after it.

    async def start(self, agents: Sequence[Settings], *, after: Component) -> None:
        """Slow preparation, such as launching MCP servers, overlaps. The agents then come up in order."""
        components = [after]
        for settings in agents:
            components.append(self.launch(settings, after=components[-1]).component)
        for component in components:
            await component.ready()

    def launch(self, settings: Settings, after: Component | None = None) -> Agent:
        """Begin to start an agent, in place of any stopped one with its id. It answers 503 until it is up."""
        harness = Harness(settings, with_worker=self.plan.worker or settings.embedded)
        stack = AsyncExitStack()

        async def take_turn() -> Client:
            if after:
                await after.ready()
            # An agent that is handed its client does not watch the server: the tree does, and stops in order.
            return (await stack.enter_async_context(connect(settings))).client

        async def run(component: Component) -> None:
            harness.start_after(take_turn)
            async with stack, harness:
                await component.hold(harness.wait)

        app = harness.asgi_app(participant=self.plan.participant)
        stop_timeout = settings.server.stop_timeout + _CLOSING_SECONDS
        component = self._tree.add(settings.label, run, stop_timeout=stop_timeout, before=self.http)
        agent = Agent(settings, harness, app, component, unquote(urlsplit(settings.base_url).path))
        self.by_id[settings.agent.id] = agent
        return agent

    async def stop(self, agents: Sequence[Agent]) -> None:
        for agent in agents:
            agent.harness.begin_stop()
        for agent in reversed(agents):
            await self._tree.stop(agent.component)

    def begin_stop(self) -> None:
        """All drain together, so a stop takes as long as the slowest call and not the sum of them."""
        for agent in self.by_id.values():
            agent.harness.begin_stop()
