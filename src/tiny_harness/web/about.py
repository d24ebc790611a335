"""The routes that tell of the agent itself: its card, and how its tasks stand."""

from datetime import UTC, datetime
from email.utils import formatdate

from a2a.server.routes import create_agent_card_routes
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tiny_harness.web.state import CONTEXT, AgentState


async def card(request: Request) -> Response:
    agent: AgentState = request.scope[CONTEXT].agent
    (route,) = create_agent_card_routes(agent.card, cache_control="max-age=300")
    response = await route.endpoint(request)
    response.headers["Last-Modified"] = formatdate(agent.started_at, usegmt=True)
    return response


async def monitor(request: Request) -> Response:
    agent: AgentState = request.scope[CONTEXT].agent
    beat = await agent.store.upkeep.last_beat()
    return JSONResponse(
        {
            "agent": agent.settings.agent.id,
            "tasks": await agent.store.queries.counts(),
            "last_heartbeat": beat and datetime.fromtimestamp(beat, UTC).isoformat(),
        }
    )
