"""What every request passes first: is the agent up, who is calling, and is it within limits."""

import math
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tiny_harness import registry, wire
from tiny_harness.concurrency import Threads, racing
from tiny_harness.config import Settings
from tiny_harness.config.addresses import is_loopback
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.task_service import MAX_ID_LENGTH, is_valid_id
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.limits import Caller, RateLimit, Refusal, Warnings, checked_weight, require_local_host
from tiny_harness.web.shares import share_of
from tiny_harness.web.state import CONTEXT, AgentState, RequestContext
from tiny_harness.web.transfer import Body, serve_timed

log = get_logger(__name__)

Resolver = Callable[[Request], str | Awaitable[str | None] | None]
Endpoint = Callable[[Request], Awaitable[Response]]

_RESOLVER_SECONDS = 30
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
        self._threads = Threads(_RESOLVER_THREADS, _RESOLVER_SECONDS)
        self._limits = limits
        self._rate = RateLimit(settings.server.rate_limit_per_minute)
        self._max_bytes = settings.server.max_request_bytes if limits else math.inf
        self._is_local = resolver is None and is_loopback(urlsplit(settings.base_url).hostname or "")
        self._warnings = Warnings()

    async def serve(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        await serve_timed(partial(self._serve, endpoint), scope, receive, send)

    async def _serve(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        with acting_as(self._settings.agent.id), suppress(ClientDisconnect), ExitStack() as until_sent:
            try:
                response = await self._answer(endpoint, Request(scope, receive), until_sent)
            except Refusal as refusal:
                response = refusal.response
            except StoreUnavailable as error:
                log.warning("%s", error)
                response = Refusal(
                    503, "The agent's store is unavailable. Try again.", retry_after=1
                ).response
            await response(scope, receive, send)

    async def _answer(self, endpoint: Endpoint, request: Request, until_sent: ExitStack) -> Response:
        if (agent := self._agent()) is None:
            raise Refusal(
                503,
                f"The agent {self._settings.agent.id} is not running: it is starting or stopping, "
                "or the app's lifespan does not enter it (see harnesses_lifespan).",
                retry_after=1,
            )
        until_sent.enter_context(agent.listeners.serving(request.scope))
        if self._is_local:
            require_local_host(request)
        body = Body(request, self._max_bytes)
        participant = await self._identify(request, body)
        address = request.client.host if request.client else ""
        caller = Caller("participant", participant) if participant else Caller("address", address)
        try:
            if limited := self._is_limited(participant):
                self._rate.count(caller)
            share = until_sent.enter_context(share_of(caller, limited=limited))
            if content := await body.read(on_growth=share.hold):
                await share.give_way()
                share.hold(checked_weight(request, content))
            return await _call(endpoint, request, body, RequestContext(agent, participant, share))
        except Refusal as refusal:
            if refusal.response.status_code == 429:
                self._warnings.warn(f"the {caller.kind} {caller.name}", refusal.message)
            raise

    def _is_limited(self, participant: str | None) -> bool:
        """An agent of this process calls for many users, who were each counted where they came in."""
        is_sibling = participant is not None and registry.url_of(participant) is not None
        return self._limits and not is_sibling and participant not in self._settings.server.rate_limit_exempt

    async def _identify(self, request: Request, body: Body) -> str | None:
        if self._resolver is None:
            participant = request.headers.get(wire.PARTICIPANT_HEADER, "").strip()
            if not is_valid_id(participant):
                raise Refusal(
                    400, f"{wire.PARTICIPANT_HEADER} must be at most {MAX_ID_LENGTH} printable characters."
                )
            return participant or None
        try:
            with anyio.fail_after(_RESOLVER_SECONDS):
                participant = await self._threads.run(
                    partial(self._resolver, Request(request.scope, body.replay))
                )
            if participant is None or (isinstance(participant, str) and is_valid_id(participant)):
                return participant or None
            raise TypeError(
                f"A resolver returns None or a str of at most {MAX_ID_LENGTH} printable characters."
            )
        except Exception:
            body.refuse_if_cut_short()  # A resolver may read it, and then this is the caller's fault.
            log.exception("the participant resolver raised")
            raise Refusal(500, "Internal error") from None


async def _call(endpoint: Endpoint, request: Request, body: Body, context: RequestContext) -> Response:
    async def hang_up() -> None:
        if (await request.receive())["type"] != "http.disconnect":
            await anyio.sleep_forever()

    # A blocking send would otherwise wait on for a caller who has gone.
    async with racing(hang_up):
        response = await endpoint(Request({**request.scope, CONTEXT: context}, body.replay))
        if context.refusal:
            # They hold the answer that was refused, and the SDK has put them in a reference cycle.
            traceback.clear_frames(context.refusal.__traceback__)
            raise context.refusal
        return response
    raise ClientDisconnect
