"""One `[[agents]]` entry: its card, and an A2A client for it."""

import functools
import ssl
import time
from collections.abc import AsyncIterator, Generator
from contextlib import contextmanager, suppress
from typing import cast

import anyio
import httpx
from a2a import types as a2a
from a2a.client import A2AClientError, Client, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import A2AError, InternalError
from google.protobuf.json_format import ParseError

from tiny_harness import registry, wire
from tiny_harness.config import Settings
from tiny_harness.config.addresses import is_loopback, protects_secrets
from tiny_harness.config.agent import PeerSettings
from tiny_harness.retry_after import retry_after
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

REQUEST_SECONDS = 30
MAX_CARD_BYTES = 256 * 1024
MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_DESCRIPTION = 1000
_CARD_FRESH_SECONDS = 300
_DESCRIBE_SECONDS = 3
_DESCRIBE_RETRY_SECONDS = 10


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Shared, as each one costs tens of milliseconds and a megabyte."""
    return httpx.create_ssl_context()


class PeerError(Exception):
    def __init__(
        self,
        message: str,
        *,
        transient: bool = True,
        maybe_delivered: bool = False,
        answer: A2AError | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.transient = transient
        self.maybe_delivered = maybe_delivered
        self.answer = answer
        self.retry_after = retry_after


class Unreadable(Exception):
    """The peer answered, but with more than we will read."""


class _Capped(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, limit: int) -> None:
        self._stream, self._limit = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._limit:
                raise Unreadable(f"it is over {self._limit} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _cap(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise Unreadable("it is compressed, which we did not ask for")
    limit = MAX_CARD_BYTES if response.url.path.endswith(".json") else MAX_RESPONSE_BYTES
    response.stream = _Capped(cast(httpx.AsyncByteStream, response.stream), limit)


@contextmanager
def exchange(seconds: float = REQUEST_SECONDS) -> Generator[None]:
    """Bound a request to a peer, and turn all that can go wrong with it into a PeerError."""
    try:
        with anyio.fail_after(seconds):
            yield
    except (
        A2AError,
        httpx.HTTPError,
        httpx.InvalidURL,
        TimeoutError,
        ValueError,
        ParseError,
        RecursionError,
    ) as error:
        cause = error.__cause__ if isinstance(error, A2AError) and error.__cause__ else error
        if isinstance(error, A2AError) and not isinstance(error, A2AClientError | InternalError):
            raise PeerError(f"{error.message:.300}", transient=False, answer=error) from None
        if isinstance(cause, httpx.HTTPStatusError):
            status = cause.response.status_code
            raise PeerError(
                f"HTTP {status} from {cause.request.url}",
                transient=status >= 500 or status in (404, 408, 429),  # 404: a reload may have it unmounted.
                maybe_delivered=status >= 500 and status != 503,
                retry_after=retry_after(cause.response.headers),
            ) from None
        unsent = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
        raise PeerError(
            f"{type(cause).__name__} {cause!s:.300}".strip(), maybe_delivered=not unsent
        ) from None


class Peer:
    def __init__(self, entry: PeerSettings, settings: Settings) -> None:
        self.entry = entry
        self.id = entry.id
        self.token = settings.secret(entry.token_env) if entry.token_env else None
        self.card = a2a.AgentCard()
        headers = httpx.Headers({wire.PARTICIPANT_HEADER: settings.agent.id, "Accept-Encoding": "identity"})
        headers.update(entry.headers)
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        self._nearby = entry.url is None or is_loopback(httpx.URL(entry.url).host)
        self.http = httpx.AsyncClient(
            headers=headers,
            verify=tls_context(),
            event_hooks={"response": [_cap]},
            trust_env=not self._nearby,
            timeout=httpx.Timeout(None, connect=10),  # `exchange` bounds the rest.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
        )
        self._clients: dict[bool, Client] = {}
        self.description = f"Ask the agent {self.id}."
        self._next_fetch = 0.0
        self._fetching = anyio.Lock()

    @property
    def card_is_due(self) -> bool:
        return time.monotonic() >= self._next_fetch

    async def refresh_card(self) -> None:
        """Update `description`. A peer that is down costs a step little."""
        with anyio.move_on_after(_DESCRIBE_SECONDS), suppress(PeerError):
            async with self._fetching:
                if self.card_is_due:
                    await self._fetch_card()

    async def client(self, *, streaming: bool = False) -> Client:
        if not self._clients:
            await self._fetch_card()
        return self._clients[streaming]

    async def _fetch_card(self) -> None:
        configured = self.entry.url or registry.url_of(self.id)
        if configured is None:
            raise PeerError("no agent with that id runs in this process, and its [[agents]] entry has no url")
        if self.token and not protects_secrets(configured):
            raise PeerError(f"its token would cross the network unencrypted to {configured}", transient=False)
        card_url = configured.rstrip("/")
        if not card_url.endswith(".json"):
            card_url += AGENT_CARD_WELL_KNOWN_PATH
        pause = _DESCRIBE_RETRY_SECONDS
        try:
            with exchange():
                response = await self.http.get(card_url)
                card = parse_agent_card(response.raise_for_status().json())
                self._pin_origin(card, httpx.URL(configured))
                self._clients = {streaming: self._connect(card, streaming) for streaming in (False, True)}
            pause = _CARD_FRESH_SECONDS
        except Unreadable as error:
            raise PeerError(f"its card is unreadable: {error}", transient=False) from None
        finally:
            self._next_fetch = time.monotonic() + pause
        self.card, self.description = card, self._flatten(card)

    def _connect(self, card: a2a.AgentCard, streaming: bool) -> Client:
        bindings = ["JSONRPC", "HTTP+JSON"]
        config = ClientConfig(
            streaming=streaming, httpx_client=self.http, supported_protocol_bindings=bindings
        )
        return ClientFactory(config).create(card)

    def _pin_origin(self, card: a2a.AgentCard, configured: httpx.URL) -> None:
        """Credentials go only where they were configured, and a sibling is called where it listens."""
        if self._nearby or self.token or self.entry.headers:
            for interface in card.supported_interfaces:
                if interface.protocol_binding != "GRPC":
                    interface.url = str(configured.copy_with(raw_path=httpx.URL(interface.url).raw_path))

    def _flatten(self, card: a2a.AgentCard) -> str:
        skills = [f"{s.name}: {s.description}" for s in card.skills if s.description != card.description]
        text = " ".join([f"Ask {card.name}.", card.description, *skills])
        text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
        if len(text) > MAX_DESCRIPTION:
            log.warning("the card of %s is cut to %d characters for the model", self.id, MAX_DESCRIPTION)
        return text[:MAX_DESCRIPTION]
