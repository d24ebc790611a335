"""`/health` says whether the agents can work, and `/health/live` only that the process answers."""

from collections.abc import Awaitable, Callable, Mapping

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiny_harness.telemetry.redaction import redact

Check = Callable[[], Awaitable[str | None]]
# Longer than the time-out of a call to Temporal, so that the check itself can name what is wrong.
TIMEOUT_SECONDS = 8


def health_routes(checks: Callable[[], Mapping[str, Check]]) -> list[Route]:
    """`checks` gives one for each agent that the process has at the moment."""

    async def health(request: Request) -> Response:
        return await health_response(checks())

    async def live(request: Request) -> Response:
        return await health_response({})

    return [Route("/health", health), Route("/health/live", live)]


async def health_response(checks: Mapping[str, Check]) -> Response:
    """200 if no agent's check gives a reason, else 503 with the reasons. The checks run together."""
    reasons: dict[str, str | None] = dict.fromkeys(checks, f"no answer in {TIMEOUT_SECONDS} s")

    async def run(agent_id: str) -> None:
        reasons[agent_id] = await checks[agent_id]()

    with anyio.move_on_after(TIMEOUT_SECONDS):
        async with anyio.create_task_group() as group:
            for agent_id in checks:
                group.start_soon(run, agent_id)
    headers = {"Cache-Control": "no-store"}
    if down := {agent_id: redact(why) for agent_id, why in reasons.items() if why}:
        reason = "; ".join(f"{agent_id}: {why}" for agent_id, why in down.items())
        return JSONResponse({"status": "unavailable", "reason": reason, "agents": down}, 503, headers)
    return JSONResponse({"status": "ok"}, headers=headers)
