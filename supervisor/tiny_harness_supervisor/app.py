"""The combined app: the routes of the process, then whichever agents run at the moment."""

import functools

import anyio
import anyio.to_thread
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.types import Receive, Scope, Send

from tiny_harness.harness import Harness, operator_routes
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.metrics import prometheus_text
from tiny_harness.web.console import console_routes
from tiny_harness.web.health import TIMEOUT_SECONDS, health_routes
from tiny_harness.web.protocols.root import shared_app
from tiny_harness_supervisor.agents import Agent, Agents

_log = get_logger(__name__)


def combined_app(agents: Agents, *, at_root: bool, ui: bool) -> Starlette:
    """With `at_root` there is one agent, which takes every path but /health and /metrics."""

    async def metrics(request: Request) -> Response:
        with anyio.move_on_after(TIMEOUT_SECONDS):
            async with anyio.create_task_group() as group:
                for agent in agents.by_id.values():
                    group.start_soon(_count_tasks, agent)
        text, content_type = await anyio.to_thread.run_sync(prometheus_text)
        return Response(text, media_type=content_type)

    async def roster(request: Request) -> Response:
        return JSONResponse({"agents": [_describe(agent) for agent in agents.by_id.values()]})

    async def home(request: Request) -> Response:
        return RedirectResponse("ui/" if ui else "agents")

    @functools.lru_cache(maxsize=1)  # Until a reload.
    def operator_app(*harnesses: Harness) -> Router:
        return Router(operator_routes(*harnesses, participant=agents.plan.participant))

    async def to_agent(scope: Scope, receive: Receive, send: Send) -> None:
        path: str = scope["path"]
        for agent in agents.by_id.values():
            if f"{path}/".startswith(f"{agent.path}/"):
                # Clients leave the slash out or double it, and many do not follow a redirected POST.
                rest = path.removeprefix(agent.path).lstrip("/")
                inner = {"root_path": agent.path, "path": f"{agent.path}/{rest}"}
                return await agent.app({**scope, **inner}, receive, send)
            if at_root:
                return await agent.app(scope, receive, send)
        if shared := shared_app(path, [(each.settings, each.app) for each in agents.by_id.values()]):
            return await shared(scope, receive, send)
        message = "No agent is served at this path. GET /agents lists them."
        if path.startswith("/operator/"):
            if (spanning := operator_app(*(each.harness for each in agents.by_id.values()))).routes:
                return await spanning(scope, receive, send)
            message = "No agent lists anybody in [server] operators."
        if path.endswith(AGENT_CARD_WELL_KNOWN_PATH):
            message += " Some clients need the agent's URL to end with a slash."
        return await JSONResponse({"error": {"code": 404, "message": message}}, 404)(scope, receive, send)

    health = health_routes(lambda: {i: agent.check_health for i, agent in agents.by_id.items()})
    routes = [*health, Route("/metrics", metrics)]
    if not at_root:
        routes += [Route("/", home), Route("/agents", roster), *(console_routes() if ui else [])]
    return Starlette(routes=[*routes, Mount("", to_agent)])


async def _count_tasks(agent: Agent) -> None:
    try:
        await agent.harness.refresh_metrics()
    except Exception as error:  # The other metrics matter most when a store is down.
        _log.warning("could not count the tasks of %s: %s", agent.settings.agent.id, error)


def _describe(agent: Agent) -> dict[str, object]:
    settings = agent.settings
    return {
        "id": settings.agent.id,
        "name": settings.name,
        "description": settings.description,
        "url": settings.base_url,
        "path": agent.path,
        "delegates_to": [peer.id for peer in settings.agents],
    }
