"""Finds the agents at a URL, sends them messages, and follows each task through outages."""

import getpass
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import anyio
import anyio.to_thread
import httpx
from a2a import types as a2a
from a2a.client import A2ACardResolver
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import UnsupportedOperationError
from pydantic import BaseModel, ValidationError

from tiny_harness import wire
from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness.peers.client import connect, open_http
from tiny_harness.peers.errors import PeerError, explained
from tiny_harness.peers.files import FileLost, file_of
from tiny_harness.task.files import File
from tiny_harness.task.requests import Response
from tiny_harness_supervisor.chat.files import save_file
from tiny_harness_supervisor.chat.turn import ChatTurn

PATIENCE_SECONDS = 120
_RETRY_SECONDS = 0.5
_ASKING_SECONDS = 2
# A stream is pinged every 15 s, so one that is silent for a minute is dead.
_TIMEOUT = httpx.Timeout(60, connect=10)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([ -~]*)", re.ASCII)

OnChange = Callable[[ChatTurn], Awaitable[None]]


class Unavailable(HarnessError):
    """A failure that may pass."""


class Listed(BaseModel):
    """An agent to choose from. `path` leads from the URL that listed it."""

    name: str
    description: str = ""
    path: str = ""


class _Listing(BaseModel):
    agents: list[Listed]


def http_client(participant: str | None, headers: Sequence[str]) -> httpx.AsyncClient:
    participant = participant or getpass.getuser()
    if not participant.isprintable():
        raise ConfigError(f"The participant id {participant!r} is unprintable. Name one with --participant.")
    sent = httpx.Headers({wire.PARTICIPANT_HEADER: participant.strip()}, encoding="utf-8")
    for header in headers:
        if not (match := _HEADER.fullmatch(header)):  # Not quoted in the error: it may hold a secret.
            raise ConfigError('--header must be ASCII of the form "Name: value".')
        sent[match[1]] = match[2].strip()
    return open_http(sent, _TIMEOUT, bounded=False)


def base_url(url: str) -> str:
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return url.removesuffix(AGENT_CARD_WELL_KNOWN_PATH).rstrip("/")
    raise ConfigError(f'"{url}" is not an HTTP URL. Give one such as http://127.0.0.1:8080/agents/ID.')


async def discover(http: httpx.AsyncClient, url: str) -> list[Listed]:
    """The agent whose card is at `url`, or else those of the supervised service there."""
    with _explained(url):
        response = await http.get(url + AGENT_CARD_WELL_KNOWN_PATH)
        if response.status_code != 404:
            response.raise_for_status()
            with suppress(ValidationError):
                return [Listed.model_validate_json(response.content).model_copy(update={"path": ""})]
        with suppress(ValidationError):
            if agents := _Listing.model_validate_json((await http.get(f"{url}/agents")).content).agents:
                return agents
    raise HarnessError(f"There is no agent at {url}. A supervised service has its agents at /agents/ID.")


def new_message(
    content: str | Response, *, context_id: str = "", task_id: str = "", files: Sequence[File] = ()
) -> a2a.Message:
    part = (
        a2a.Part(text=content)
        if isinstance(content, str)
        else wire.data_part(wire.dump(wire.RESPONSE, content))
    )
    parts = [*([part] if content else []), *map(wire.upload_part, files)]
    return a2a.Message(
        message_id=str(uuid4()), role=a2a.Role.ROLE_USER, parts=parts, context_id=context_id, task_id=task_id
    )


def is_ours(card: a2a.AgentCard) -> bool:
    return any(extension.uri == wire.TASK_EXTENSION for extension in card.capabilities.extensions)


class RemoteAgent:
    """Any A2A agent. Its methods raise HarnessError with one line that is fit to show."""

    def __init__(self, http: httpx.AsyncClient, url: str, card: a2a.AgentCard) -> None:
        self.url, self.card, self._http = url, card, http
        try:
            self._client = connect(http, card, streaming=True)
        except ValueError:
            raise HarnessError(f"The agent at {url} offers neither JSON-RPC nor HTTP+JSON.") from None

    @classmethod
    async def at(cls, http: httpx.AsyncClient, url: str) -> "RemoteAgent":
        with _explained(url):
            card = await A2ACardResolver(http, url).get_agent_card()
        if is_ours(card):
            # Ours answer beside their card. The public URL in it may be out of reach, as through a tunnel.
            for interface in card.supported_interfaces:
                interface.url = f"{url}/" if interface.protocol_binding == "JSONRPC" else url
        return cls(http, url, card)

    async def send(self, message: a2a.Message, turn: ChatTurn, on_change: OnChange) -> None:
        """Send, then follow the task for as long as `turn.running`."""
        accepted = False

        async def on_event(turn: ChatTurn) -> None:
            nonlocal accepted
            accepted = True
            await on_change(turn)

        try:
            with _explained(self.url):
                events = self._client.send_message(a2a.SendMessageRequest(message=message))
                await _consume(events, turn, on_event)
        except Unavailable:
            if not accepted:
                raise
        if not accepted or (turn.running and not turn.task.id):
            raise HarnessError(f"The agent at {self.url} ended its stream without an answer or a task.")
        await self.follow(turn, on_change)

    async def follow(self, turn: ChatTurn, on_change: OnChange) -> None:
        """For as long as `turn.running`. Gives up on an agent that is away for too long."""
        lost_at = 0.0
        while turn.running:
            try:
                with _explained(self.url):
                    await _consume(self._watch(turn), turn, on_change)
            except Unavailable as error:
                if not turn.reconnecting:
                    turn.reconnecting, lost_at = True, anyio.current_time()
                    await on_change(turn)
                if anyio.current_time() - lost_at > PATIENCE_SECONDS:
                    turn.reconnecting = False
                    raise HarnessError(f"{error} Task {turn.task.id} goes on when it is back.") from None
            if turn.running:
                await anyio.sleep(_RETRY_SECONDS)

    async def keep_current(self, turn: ChatTurn, on_change: OnChange) -> None:
        """Follow it to its end. While it asks, it may be answered elsewhere, or its request may expire."""
        await self.follow(turn, on_change)
        while turn.needs_reply and is_ours(self.card):
            await anyio.sleep(_ASKING_SECONDS)
            with suppress(Unavailable), _explained(self.url):
                task = await self._client.get_task(a2a.GetTaskRequest(id=turn.task.id))
                if task != turn.task:
                    turn.apply(a2a.StreamResponse(task=task))
                    await on_change(turn)
            await self.follow(turn, on_change)

    async def cancel(self, turn: ChatTurn) -> None:
        with _explained(self.url):
            turn.task.CopyFrom(await self._client.cancel_task(a2a.CancelTaskRequest(id=turn.task.id)))

    async def save_files(self, turn: ChatTurn, folder: Path) -> list[Path]:
        """Links are not fetched."""
        saved: list[Path] = []
        for part in turn.files:
            try:
                with _explained(self.url):
                    file = await file_of(self._http, self.url, turn.task.id, part)
            except FileLost as error:
                raise HarnessError(f"Cannot save {part.filename}: {error}.") from None
            if file:
                saved.append(await anyio.to_thread.run_sync(save_file, file, folder))
        return saved

    async def recent(self) -> list[ChatTurn]:
        """The participant's last 100 tasks, newest first, without their messages."""
        with _explained(self.url):
            page = await self._client.list_tasks(a2a.ListTasksRequest(page_size=100, history_length=0))
        return [ChatTurn(task) for task in page.tasks]

    async def conversation(self, context_id: str) -> list[ChatTurn]:
        """Its last 100 tasks, oldest first."""
        query = a2a.ListTasksRequest(context_id=context_id, page_size=100, include_artifacts=True)
        with _explained(self.url):
            return [ChatTurn(task) for task in reversed((await self._client.list_tasks(query)).tasks)]

    async def _watch(self, turn: ChatTurn) -> AsyncIterator[a2a.StreamResponse]:
        yield a2a.StreamResponse(task=await self._client.get_task(a2a.GetTaskRequest(id=turn.task.id)))
        if turn.running and self.card.capabilities.streaming:
            with suppress(UnsupportedOperationError):  # It has just ended; the next round fetches it.
                async for event in self._client.subscribe(a2a.SubscribeToTaskRequest(id=turn.task.id)):
                    yield event
                    if not turn.running:
                        return


async def _consume(events: AsyncIterator[a2a.StreamResponse], turn: ChatTurn, on_change: OnChange) -> None:
    async for event in events:
        turn.apply(event)
        await on_change(turn)
        # The stream of a reply may open with the task as it was, still waiting for that reply.
        if not turn.running and (event.HasField("status_update") or turn.waiting):
            return


@contextmanager
def _explained(url: str) -> Generator[None]:
    try:
        with explained(url):
            yield
    except PeerError as error:
        login = ' Pass credentials, as with --header "Authorization: Bearer $TOKEN".'
        text = f"{error}.{login if error.status in (401, 403) else ''}"
        raise (Unavailable if error.transient else HarnessError)(text) from None
