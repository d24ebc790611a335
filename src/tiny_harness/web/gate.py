"""What every request passes first: is the agent up, who is calling, and is it within limits."""

import math
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tiny_harness import registry
from tiny_harness.concurrency import racing
from tiny_harness.config import Settings
from tiny_harness.config.addresses import is_loopback
from tiny_harness.store.database import StoreUnavailable
from tiny_harness.task.people import Participant
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.identity import Identity, Resolver
from tiny_harness.web.limits import Caller, RateLimit, Refusal, Warnings, checked_weight, require_local_host
from tiny_harness.web.shares import share_of
from tiny_harness.web.state import CONTEXT, AgentState, RequestContext
from tiny_harness.web.transfer import Body, serve_timed
from tiny_harness.web.uploads import Uploads

log = get_logger(__name__)

_NO_FILES = " This agent takes no files, as it has no [agent] accepts."

Endpoint = Callable[[Request], Awaitable[Response]]
ErrorForm = Callable[[Refusal], Response]


def _plain_error(refusal: Refusal) -> Response:
    return refusal.response


@dataclass(frozen=True)
class Destination:
    """Where a request goes once it has passed the gate."""

    endpoint: Endpoint
    error: ErrorForm = _plain_error
    """Turns a refusal into an error of the endpoint's protocol."""
    is_callback: bool = False
    """Whoever posts to a callback URL has no login here, and may send any kind of body."""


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
        self._identity = Identity(settings.server, resolver)
        self._has_resolver, self._limits = resolver is not None, limits
        self._rate = RateLimit(settings.server.rate_limit_per_minute)
        self._max_bytes = settings.server.max_request_bytes if limits else math.inf
        self._max_upload_bytes = settings.max_upload_bytes if limits else math.inf
        self._is_local = resolver is None and is_loopback(urlsplit(settings.base_url).hostname or "")
        self._warnings = Warnings()

    @property
    def is_open(self) -> bool:
        """Whether its agent is running."""
        return self._agent() is not None

    async def serve(self, to: Destination, scope: Scope, receive: Receive, send: Send) -> None:
        await serve_timed(partial(self._serve, to), scope, receive, send)

    async def _serve(self, to: Destination, scope: Scope, receive: Receive, send: Send) -> None:
        with acting_as(self._settings.agent.id), suppress(ClientDisconnect), ExitStack() as until_sent:
            try:
                response = await self._answer(to, Request(scope, receive), until_sent)
            except Refusal as refusal:
                response = to.error(refusal)
            except StoreUnavailable as cause:
                log.warning("%s", cause)
                response = to.error(
                    Refusal(503, "The agent's store is unavailable. Try again.", retry_after=1)
                )
            await response(scope, receive, send)

    async def _answer(self, to: Destination, request: Request, until_sent: ExitStack) -> Response:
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
        takes_files = bool(self._settings.agent.accepts) and not to.is_callback
        note = "" if takes_files or to.is_callback else _NO_FILES
        body = Body(request, self._max_upload_bytes if takes_files else self._max_bytes, note)
        uploads = Uploads(self._max_bytes)
        participant = None if to.is_callback else await self._identity.of(request, body)
        address = request.client.host if request.client else ""
        caller = Caller("participant", participant.id) if participant else Caller("address", address)
        limited, is_trusted = self._is_limited(participant), agent.tasks.trusts(participant)

        def count_user(user: Participant | None) -> None:
            nonlocal caller
            if limited and is_trusted and self._is_limited(user):
                caller = Caller("participant", user.id) if user else caller
                self._rate.count(caller)

        try:
            if limited and not is_trusted:  # A trusted agent calls for many, and only its body says for whom.
                self._rate.count(caller)
            share = until_sent.enter_context(share_of(caller, limited=limited))
            if takes_files:
                await share.wait_for_room(body.declared_size)
                content = await body.read_without_files(share, uploads)
            else:
                content = await body.read(on_growth=share.hold)
            if content and not to.is_callback:
                await share.give_way()
                share.hold(checked_weight(request, content))
            has_bad_token = self._has_resolver and not participant and "authorization" in request.headers
            context = RequestContext(agent, participant, share, count_user, uploads, has_bad_token)
            return await _call(to.endpoint, request, body, context)
        except Refusal as refusal:
            if refusal.response.status_code == 429:
                self._warnings.warn(f"the {caller.kind} {caller.name}", refusal.message)
            raise

    def _is_limited(self, participant: Participant | None) -> bool:
        """An agent of this process is not limited: each of its users was counted at their own request."""
        exempt = self._settings.server.rate_limit_exempt
        return self._limits and not (
            participant and (registry.url_of(participant.id) or participant.id in exempt)
        )


async def _call(endpoint: Endpoint, request: Request, body: Body, context: RequestContext) -> Response:
    async def hang_up() -> None:
        if (await request.receive())["type"] != "http.disconnect":
            await anyio.sleep_forever()

    # A blocking send would otherwise wait on for a caller who has gone.
    async with racing(hang_up):
        response = await endpoint(Request({**request.scope, CONTEXT: context}, body.replay))
        if context.refusal:
            # Free the refused answer now. These frames hold it, and the SDK has put them in a cycle.
            traceback.clear_frames(context.refusal.__traceback__)
            raise context.refusal
        return response
    raise ClientDisconnect
