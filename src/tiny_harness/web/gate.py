"""What every request passes first: is the agent up, who is calling, and is it within limits."""

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tiny_harness import wire
from tiny_harness.concurrency import Threads, racing
from tiny_harness.config import Settings
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.task_service import MAX_ID_LENGTH, is_valid_id
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.limits import RateLimit, Refusal, read_body, require_plain_json
from tiny_harness.web.state import CONTEXT, AgentState, RequestContext

log = get_logger(__name__)

Resolver = Callable[[Request], str | Awaitable[str | None] | None]
Endpoint = Callable[[Request], Awaitable[Response]]

_WAIT_SECONDS = 30
_RESOLVER_THREADS = 40


class Gate:
    def __init__(
        self,
        settings: Settings,
        agent: Callable[[], AgentState | None],
        resolver: Resolver | None,
        *,
        limits: bool,
    ) -> None:
        self._settings = settings
        self._agent = agent
        self._resolver = resolver
        self._threads = Threads(_RESOLVER_THREADS, _WAIT_SECONDS)
        self._rate = RateLimit(settings.server.rate_limit_per_minute) if limits else None
        self._max_bytes = settings.server.max_request_bytes if limits else math.inf

    async def serve(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        agent = self._agent()
        watched = agent.listeners.serving(scope) if agent else nullcontext()
        with acting_as(self._settings.agent.id), watched, suppress(ClientDisconnect):
            try:
                response = await self._answer(agent, endpoint, Request(scope, receive))
            except Refusal as refusal:
                response = refusal.response
            except StoreUnavailable as error:
                log.warning("%s", error)
                response = Refusal(
                    503, "The agent's store is unavailable. Try again.", retry_after=1
                ).response
            await response(scope, receive, send)

    async def _answer(self, agent: AgentState | None, endpoint: Endpoint, request: Request) -> Response:
        if agent is None:
            raise Refusal(
                503,
                f"The agent {self._settings.agent.id} is not running: it is starting or stopping, "
                "or the app's lifespan does not enter it (see harnesses_lifespan).",
                retry_after=1,
            )
        try:
            with anyio.fail_after(_WAIT_SECONDS):
                body = await read_body(request, self._max_bytes)
        except TimeoutError:
            raise Refusal(408, f"The request's body did not arrive within {_WAIT_SECONDS} s.") from None

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def hang_up() -> None:
            if (await request.receive())["type"] != "http.disconnect":
                await anyio.sleep_forever()

        participant = await self._identify(Request(request.scope, replay))
        if self._rate and participant not in self._settings.server.rate_limit_exempt:
            address = request.client.host if request.client else ""
            self._rate.count(("participant", participant) if participant else ("address", address))
        if body:
            require_plain_json(request, body)
        # A blocking send would otherwise wait on for a caller who has gone.
        async with racing(hang_up):
            return await endpoint(
                Request({**request.scope, CONTEXT: RequestContext(agent, participant)}, replay)
            )
        raise ClientDisconnect

    async def _identify(self, request: Request) -> str | None:
        if self._resolver is None:
            participant = request.headers.get(wire.PARTICIPANT_HEADER, "").strip()
            if not is_valid_id(participant):
                raise Refusal(
                    400, f"{wire.PARTICIPANT_HEADER} must be at most {MAX_ID_LENGTH} printable characters."
                )
            return participant or None
        try:
            with anyio.fail_after(_WAIT_SECONDS):
                participant = await self._threads.run(partial(self._resolver, request))
            if participant is None or (isinstance(participant, str) and is_valid_id(participant)):
                return participant or None
            raise TypeError(
                f"A resolver returns None or a str of at most {MAX_ID_LENGTH} printable characters."
            )
        except Exception:
            log.exception("the participant resolver raised")
            raise Refusal(500, "Internal error") from None
