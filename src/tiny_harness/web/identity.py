"""Who made a request: the host's resolver says, or else its headers do. We authenticate nobody."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
from pydantic import ValidationError
from starlette.requests import Request

from tiny_harness.concurrency import Threads
from tiny_harness.config import Settings
from tiny_harness.config.addresses import is_loopback, split_bind
from tiny_harness.config.agent import PeerSettings
from tiny_harness.config.service import ServerSettings
from tiny_harness.config.values import MAX_ID_LENGTH
from tiny_harness.task.people import MAX_ROLES, Participant
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.web.limits import Refusal
from tiny_harness.web.transfer import Body

log = get_logger(__name__)

Resolver = Callable[[Request], Participant | str | Awaitable[Participant | str | None] | None]

_RESOLVER_SECONDS = 30
_RESOLVER_THREADS = 40


def exposed_default(settings: Settings) -> str | None:
    """A warning for an agent with no resolver, if strangers would all be one participant."""
    server = settings.server
    hosts = split_bind(server.bind)[0], urlsplit(settings.base_url).hostname or ""
    if server.default_participant is None or all(map(is_loopback, hosts)):
        return None
    return (
        "[server] default_participant is set beyond loopback, so whoever reaches the agent can read and "
        f'approve the tasks of "{server.default_participant}". Remove it, and have each caller named.'
    )


def missing_token(settings: Settings, peer: PeerSettings) -> str | None:
    """A warning for a peer behind a resolver, which replaces the header in which an agent names itself."""
    if peer.token_env:
        return None
    return (
        f'[[agents]] "{peer.id}" has no token_env, so the resolver may refuse its delegations. '
        f'Give it a token that the resolver maps to "{settings.agent.id}".'
    )


class Identity:
    def __init__(self, server: ServerSettings, resolver: Resolver | None) -> None:
        self._server, self._resolver = server, resolver
        self._threads = Threads(_RESOLVER_THREADS, _RESOLVER_SECONDS)

    async def of(self, request: Request, body: Body) -> Participant | None:
        if self._resolver is None:
            return from_headers(self._server, request)
        try:
            with anyio.fail_after(_RESOLVER_SECONDS):
                found = await self._threads.run(partial(self._resolver, Request(request.scope, body.replay)))
            if isinstance(found, str):
                return Participant(found) if found else None
            if found is None or isinstance(found, Participant):
                return found
            raise TypeError("A resolver returns a Participant, an id or None.")
        except Exception:
            body.refuse_if_cut_short()  # A resolver may read it, and then this is the caller's fault.
            log.exception("the participant resolver raised")
            raise Refusal(500, "Internal error") from None


def from_headers(server: ServerSettings, request: Request) -> Participant | None:
    if not (name := _as_sent(request.headers.get(server.participant_header, "")).strip()):
        return Participant(server.default_participant) if server.default_participant else None
    lines = request.headers.getlist(server.roles_header) if server.roles_header else ()
    roles = [role.strip() for line in lines for role in _as_sent(line).split(",") if role.strip()]
    try:
        return Participant(name, roles)
    except ValidationError:
        also = f", and {server.roles_header} at most {MAX_ROLES} such names" if roles else ""
        raise Refusal(
            400,
            f"{server.participant_header} must be at most {MAX_ID_LENGTH} printable characters{also}.",
        ) from None


def _as_sent(value: str) -> str:
    """Starlette reads a header as Latin-1, which release 0.1 went by. Gateways and curl write UTF-8."""
    with suppress(UnicodeError):
        return value.encode("latin-1").decode()
    return value
