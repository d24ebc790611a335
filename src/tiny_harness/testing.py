"""Test your agents: a scripted model, a real agent that runs for the length of a block, and replays."""

import functools
import inspect
import json
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import anyio.to_thread
import httpx
from a2a import types as a2a
from a2a.client import Client, ClientCallContext, ClientConfig, create_client
from pydantic import JsonValue
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tiny_harness import wire
from tiny_harness.agent.commands import Command
from tiny_harness.agent.models.protocol import Model, ModelRequest
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.tools.functions import Function
from tiny_harness.cases.files import case_paths, read_case
from tiny_harness.concurrency import racing
from tiny_harness.config import Settings
from tiny_harness.config.document import Table
from tiny_harness.errors import HarnessError
from tiny_harness.harness import Harness
from tiny_harness.peers.client import tls_context
from tiny_harness.peers.files import file_of, file_parts
from tiny_harness.replay.results import Replayed
from tiny_harness.replay.run import play
from tiny_harness.replay.stand_in import open_stand_in
from tiny_harness.replay.suite import settings_of
from tiny_harness.task.details import TASK_KEY
from tiny_harness.task.files import File
from tiny_harness.task.people import Participant
from tiny_harness.task.transcript import JsonObject, Reply, ToolCall
from tiny_harness.web.server import address_of, listen, serve_http

__all__ = [
    "Replayed",
    "RunningAgent",
    "ScriptedModel",
    "TaskView",
    "call",
    "cases",
    "replay",
    "running_agent",
]

# Only this process knows the name, so nobody else can claim roles with it.
_WHOLE_PARTICIPANT = f"x-participant-{uuid4().hex}"

Output = str | ToolCall | Sequence[str | ToolCall] | Reply | Exception
Turn = Output | Callable[[ModelRequest], Output | Awaitable[Output]]


def call(name: str, /, **arguments: JsonValue) -> ToolCall:
    return ToolCall(name, json.dumps(arguments))


class ScriptedModel:
    """Plays its turns in order, and then repeats the last. `requests` records what it was shown.

    A turn is text, a `call`, a list of those, a `Reply`, an exception to raise, or a function of the request
    that returns one of them.
    """

    def __init__(self, first: Turn, *later: Turn) -> None:
        self._turns = (first, *later)
        self.requests: list[ModelRequest] = []

    async def __call__(self, request: ModelRequest) -> Reply:
        turn = self._turns[min(len(self.requests), len(self._turns) - 1)]
        self.requests.append(request)
        output = turn(request) if callable(turn) else turn
        if inspect.isawaitable(output):
            output = await output
        if isinstance(output, Exception):
            raise output
        if isinstance(output, Reply):
            return output
        pieces = [output] if isinstance(output, str | ToolCall) else output
        texts = [piece for piece in pieces if isinstance(piece, str)]
        for text in texts:
            request.emit(text)
        return Reply("".join(texts), tuple(piece for piece in pieces if isinstance(piece, ToolCall)))


@dataclass(frozen=True)
class TaskView:
    """An A2A task, with the parts that tests ask about at hand."""

    task: a2a.Task

    @property
    def id(self) -> str:
        return self.task.id

    @property
    def context_id(self) -> str:
        return self.task.context_id

    @property
    def state(self) -> str:
        return wire.state_name(self.task.status.state)

    @property
    def text(self) -> str:
        """The answer, the question, or the cause of the failure."""
        return "".join(part.text for part in self.task.status.message.parts)

    @property
    def request(self) -> JsonValue:
        """The data part of a question, an approval request or a wait."""
        parts = () if self.state == "COMPLETED" else self.task.status.message.parts
        return next((wire.to_json(part)["data"] for part in parts if part.HasField("data")), None)

    @property
    def data(self) -> JsonValue:
        """The answer of an agent with `[agent] output`."""
        parts = (part for artifact in self.task.artifacts for part in artifact.parts)
        return next((wire.to_json(part)["data"] for part in parts if part.HasField("data")), None)

    @property
    def details(self) -> JsonValue:
        """The task extension: `tool_calls`, `sub_tasks`, `plan`, `usage` and the rest."""
        return wire.to_json(self.task.metadata)[TASK_KEY]


class RunningAgent:
    """Talks to the agent as any client does. For roles or claims, give a `Participant` in place of an id."""

    def __init__(self, harness: Harness, client: Client) -> None:
        self.harness = harness
        self.url = harness.url
        self._client = client

    async def send(
        self,
        content: str | JsonObject,
        *,
        participant: str | Participant = "alice",
        task_id: str | None = None,
        context_id: str | None = None,
        wait: bool = True,
        files: Sequence[File] = (),
    ) -> TaskView:
        """Send text or data and, with `wait`, return when the task ends, asks or begins a long wait."""
        message = a2a.Message(
            message_id=str(uuid4()),
            role=a2a.Role.ROLE_USER,
            task_id=task_id,
            context_id=context_id,
            parts=[a2a.Part(text=content) if isinstance(content, str) else wire.data_part(content)],
        )
        message.parts.extend(map(wire.upload_part, files))
        request = a2a.SendMessageRequest(
            message=message,
            configuration={"return_immediately": not wait},
            metadata={wire.RETURN_AT_WAIT_KEY: True},
        )
        (response,) = [
            event async for event in self._client.send_message(request, context=self._as(participant))
        ]
        return TaskView(response.task)

    async def get(self, task_id: str, *, participant: str | Participant = "alice") -> TaskView:
        return TaskView(
            await self._client.get_task(a2a.GetTaskRequest(id=task_id), context=self._as(participant))
        )

    async def cancel(self, task_id: str, *, participant: str | Participant = "alice") -> TaskView:
        return TaskView(
            await self._client.cancel_task(a2a.CancelTaskRequest(id=task_id), context=self._as(participant))
        )

    async def files(self, task: TaskView, *, participant: str | Participant = "alice") -> list[File]:
        """Download the files that the task has returned. Links are left out."""
        async with _http() as http:
            http.headers.update(self._headers(participant))
            found = [await file_of(http, self.url, task.id, part) for part in file_parts(task.task)]
        return [file for file in found if file]

    async def approvals(self, *, participant: str | Participant) -> list[JsonObject]:
        """The first page of the requests that they may decide."""
        return (await self._request("GET", "approvals", participant)).json()["approvals"]

    async def decide(
        self,
        approval_id: JsonValue,
        approved: bool,
        *,
        participant: str | Participant,
        arguments: JsonObject | None = None,
        text: str | None = None,
    ) -> None:
        """Raises HarnessError, which names the HTTP status, if the decision is refused."""
        decision: JsonObject = {"approved": approved, "arguments": arguments, "text": text}
        await self._request("POST", f"approvals/{approval_id}", participant, decision)

    async def _request(
        self, method: str, path: str, participant: str | Participant, body: JsonObject | None = None
    ) -> httpx.Response:
        async with _http() as http:
            response = await http.request(
                method, f"{self.url}/{path}", json=body, headers=self._headers(participant)
            )
        if response.is_error:
            raise HarnessError(f"{response.status_code}: {response.json()['error']['message']}")
        return response

    def _as(self, participant: str | Participant) -> ClientCallContext:
        return ClientCallContext(service_parameters=self._headers(participant))

    def _headers(self, participant: str | Participant) -> dict[str, str]:
        if isinstance(participant, str):
            return {self.harness.settings.server.participant_header: participant}
        return {_WHOLE_PARTICIPANT: json.dumps(wire.dump(wire.USER, participant))}


@asynccontextmanager
async def running_agent(
    model: Model | None = None,
    settings: Settings | Table | None = None,
    *,
    tools: Sequence[Function] = (),
    plugins: Sequence[Plugin] = (),
    commands: Sequence[Command] = (),
) -> AsyncGenerator[RunningAgent]:
    """Serve an agent on loopback. The port and the state folder are throwaway, unless they are set."""
    if settings is None or isinstance(settings, Mapping):
        settings = Settings(**(settings or {}))
    bind = settings.server.bind if "bind" in settings.server.model_fields_set else "127.0.0.1:0"
    with tempfile.TemporaryDirectory(prefix="tiny-harness-") as folder, listen(bind) as sock:
        state_dir = settings.state_dir if "state_dir" in settings.model_fields_set else Path(folder)
        settings = settings.replace(
            {"state_dir": state_dir, "server": {"bind": address_of(sock), "base_url": None}}
        )
        harness = Harness(settings, model=model, tools=tools, plugins=plugins, commands=commands)
        async with (
            harness,
            racing(lambda: serve_http(_app(harness), sock)),
            _http() as http,
        ):
            try:
                yield RunningAgent(
                    harness, await create_client(harness.url, ClientConfig(False, httpx_client=http))
                )
            finally:
                harness.begin_stop()


def cases(folder: str | Path) -> list[Path]:
    """The recorded cases in a folder and below it, to parametrize a test with."""
    return case_paths(Path(folder))


async def replay(
    case: str | Path,
    settings: Settings | Table | None = None,
    *,
    model: Model | None = None,
    tools: Sequence[Function] = (),
    plugins: Sequence[Plugin] = (),
    repeat: int = 1,
) -> Replayed:
    """Play a recorded case. Without `settings`, they come from the file that it names."""
    if repeat < 1:
        raise ValueError("repeat must be at least 1.")
    loaded = await anyio.to_thread.run_sync(read_case, path := Path(case))
    if settings is None:
        settings = await anyio.to_thread.run_sync(settings_of, path, loaded)
    elif isinstance(settings, Mapping):
        settings = Settings(**settings)
    async with open_stand_in(settings, model, tools, plugins) as agent:
        return Replayed(path, [await play(agent, loaded, path.parent) for _ in range(repeat)])


def _http() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=600, trust_env=False, verify=tls_context())


def _app(harness: Harness) -> ASGIApp:
    """The agent as it would be served, but for requests that bring a whole Participant."""

    async def resolve(request: Request) -> Participant:
        return wire.USER.validate_json(request.headers[_WHOLE_PARTICIPANT])

    resolved, plain = functools.cache(lambda: harness.asgi_app(resolve)), harness.asgi_app()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_whole = scope["type"] == "http" and _WHOLE_PARTICIPANT in Request(scope).headers
        await (resolved() if is_whole else plain)(scope, receive, send)

    return app
