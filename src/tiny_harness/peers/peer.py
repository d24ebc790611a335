"""One `[[agents]]` entry: its card, and an A2A client for it."""

import math
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress

import anyio
import httpx
from a2a import types as a2a
from a2a.client import Client
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH

from tiny_harness import registry, wire
from tiny_harness.config import Settings
from tiny_harness.config.addresses import is_loopback, protects_secrets
from tiny_harness.config.agent import PeerSettings
from tiny_harness.peers.client import connect, open_http
from tiny_harness.peers.errors import PeerError, Unreadable, explained
from tiny_harness.peers.pacing import Pacing
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

REQUEST_SECONDS = 30
MAX_DESCRIPTION = 1000
_CARD_FRESH_SECONDS = 300
_DESCRIBE_SECONDS = 3
_DESCRIBE_RETRY_SECONDS = 10


class Peer:
    def __init__(self, entry: PeerSettings, settings: Settings) -> None:
        self.entry = entry
        self.id, self._own_id = entry.id, settings.agent.id
        self.token = settings.secret(entry.token_env) if entry.token_env else None
        self.card = a2a.AgentCard()
        headers = httpx.Headers({wire.PARTICIPANT_HEADER: settings.agent.id})
        headers.update(entry.headers)
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        self._nearby = entry.url is None or is_loopback(httpx.URL(entry.url).host)
        timeout = httpx.Timeout(None, connect=10)  # `exchange` bounds the rest.
        self.http = open_http(headers, timeout, bounded=True, use_proxy=not self._nearby)
        self.parked, self.unanswered = Pacing(), Pacing()
        """The delegations that wait for a person, and those about which the peer does not answer."""
        self._clients: dict[bool, Client] = {}
        self.description = f"Ask the agent {self.id}."
        self._next_fetch = 0.0
        self._fetching = anyio.Lock()

    @property
    def url(self) -> str | None:
        return self.entry.url or registry.url_of(self.id)

    @property
    def base_url(self) -> str:
        """Where one of our own agents has its routes, if its entry names its card."""
        return (self.url or "").removesuffix(AGENT_CARD_WELL_KNOWN_PATH).rstrip("/")

    @property
    def is_told_the_user(self) -> bool:
        return self._sibling is not None if self.entry.share_user is None else self.entry.share_user

    @property
    def _sibling(self) -> Settings | None:
        """Its settings, if it runs in this process. A peer elsewhere may have the id of one that does."""
        is_here = self.entry.url is None or self.entry.url.rstrip("/") == registry.url_of(self.id)
        return registry.settings_of(self.id) if is_here else None

    @contextmanager
    def exchange(self, seconds: float = REQUEST_SECONDS) -> Generator[None]:
        """Bound a request to the peer, and turn all that can go wrong with it into a PeerError."""
        with explained(self.url or self.id), anyio.fail_after(seconds):
            yield

    def can_push_to(self, url: str) -> bool:
        """A push presents our token, which must not travel in the clear. Nor does it find our loopback."""
        is_out_of_reach = is_loopback(httpx.URL(url).host) and not self._nearby
        would_leak = self.token and not protects_secrets(url)
        return self.card.capabilities.push_notifications and not (is_out_of_reach or would_leak)

    @property
    def card_is_due(self) -> bool:
        return time.monotonic() >= self._next_fetch

    def describe_by(self, card: a2a.AgentCard | None) -> None:
        """For a replay, which never calls a peer."""
        self._next_fetch = math.inf
        if card:
            self.description = self._flatten(card)

    async def refresh_card(self) -> None:
        """Update `description`. A peer that is down costs a step little."""
        with anyio.move_on_after(_DESCRIBE_SECONDS), suppress(PeerError):
            async with self._fetching:
                if self.card_is_due:
                    await self._fetch_card()

    async def client(self, *, streaming: bool = False) -> Client:
        if not self._clients:
            await self._fetch_card()
        elif self.card_is_due:  # It may name a new address.
            await self.refresh_card()
        return self._clients[streaming]

    async def _fetch_card(self) -> None:
        if (configured := self.url) is None:
            text = "no agent with that id runs in this process, and its [[agents]] entry has no url"
            raise PeerError(text, missing=True)
        if self.token and not protects_secrets(configured):
            raise PeerError(f"its token would cross the network unencrypted to {configured}")
        if sibling := self._sibling:
            self.http.headers.setdefault(sibling.server.participant_header, self._own_id)
        card_url = configured.rstrip("/")
        if not card_url.endswith(".json"):
            card_url += AGENT_CARD_WELL_KNOWN_PATH
        pause = _DESCRIBE_RETRY_SECONDS
        try:
            with self.exchange():
                response = await self.http.get(card_url)
                card = parse_agent_card(response.raise_for_status().json())
                self._pin_origin(card, httpx.URL(configured))
                self._clients = {each: connect(self.http, card, streaming=each) for each in (False, True)}
            pause = _CARD_FRESH_SECONDS
        except Unreadable as error:
            raise PeerError(f"its card is unreadable: {error}") from None
        finally:
            self._next_fetch = time.monotonic() + pause
        self.card, self.description = card, self._flatten(card)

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
