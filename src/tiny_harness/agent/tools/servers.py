"""The sessions with an MCP server.

One session is kept, and is opened again by the first call that finds it gone. With `token_from`, each call
has a session of its own instead, because a server may tie a session and its state to whoever opened it.
"""

import contextvars
import math
from collections.abc import AsyncGenerator, Generator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import cast

import anyio
import httpx2
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from tiny_harness.agent.tools.content import as_text_result, returned
from tiny_harness.agent.tools.http import BadStatus, HttpServer
from tiny_harness.agent.tools.listing import list_tools, usable_page
from tiny_harness.agent.tools.outcomes import kind_of_failure, kind_of_tool_error
from tiny_harness.agent.tools.returned import Returned
from tiny_harness.agent.tools.stdio import StdioServer
from tiny_harness.agent.tools.tokens import Token, TokenSource, load_token_source
from tiny_harness.agent.tools.tool import OutcomeUnknown, Tool, ToolError, ToolUnavailable, ToolUse
from tiny_harness.config.settings import McpSettings, Settings
from tiny_harness.errors import root_cause
from tiny_harness.task.people import USER_KEY
from tiny_harness.task.transcript import JsonObject
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.spans import trace_headers

logger = get_logger(__name__)

IDEMPOTENCY_KEY = "tiny-harness/idempotency-key"
CALLBACK_URL = "tiny-harness/callback-url"
_MIN_START_TIMEOUT = 30
_CLIENT_INFO = types.Implementation(name="tiny-harness", version=version("tiny-harness"))


@dataclass(eq=False)
class _Session:
    token: Token | None = None
    """Set if the session is for one call."""
    client: Client | None = None
    tools: list[types.Tool] = field(default_factory=list[types.Tool])
    failure: str = "it was stopped"
    denied: bool = False
    """Whether it failed because the server wants another token."""
    settled: anyio.Event = field(default_factory=anyio.Event)
    """Set once there is a client, or there will be none."""
    probed: anyio.Event | None = None
    """There while the server is being probed, and set when that is done."""
    over: anyio.Event = field(default_factory=anyio.Event)
    """Set when the session is to take no more calls. Those in flight may still finish."""
    closed: anyio.Event = field(default_factory=anyio.Event)
    calls: set[anyio.Event] = field(default_factory=set[anyio.Event])
    unanswered: set[str] = field(default_factory=set[str])
    """The keys of the calls that the server may still be at work on."""

    @contextmanager
    def in_use(self) -> Generator[None]:
        self.calls.add(done := anyio.Event())
        try:
            yield
        finally:
            self.calls.remove(done)
            done.set()


class McpServer:
    """Each session is held by a task of its own in `tasks`, as the SDK demands. Cancel them to stop."""

    def __init__(self, name: str, settings: McpSettings, agent: Settings, tasks: TaskGroup) -> None:
        self._name = name
        self._settings = settings
        self._agent = agent
        self._tasks = tasks
        self._tokens: TokenSource | None = None
        self._skipped: dict[str, str] = {}
        self._older_handshake = False
        self._open_sessions: list[_Session] = []
        # A session outlives the call that opens it, so it must not log under that call's task and trace.
        self._start_soon = partial(contextvars.copy_context().run, tasks.start_soon)
        self._session = _Session()
        self._start_soon(self._hold, self._session, None)

    async def tools(self) -> list[Tool]:
        """Waits for the first session. Raises `ToolUnavailable` if there is none, or `ConfigError`."""
        if reference := self._settings.token_from:
            self._tokens = await load_token_source(self._name, reference, self._agent)
            self._session.over.set()  # It only lists the tools.
        await self._client(self._session)
        for name, reason in self._skipped.items():
            logger.warning("MCP server %s: the tool %.200s is skipped: %s", self._name, name, reason)
        return [self._as_tool(tool) for tool in self._session.tools]

    def _as_tool(self, tool: types.Tool) -> Tool:
        hints = tool.annotations or types.ToolAnnotations()
        idempotent = self._agent.tools.trust_annotations and bool(
            hints.read_only_hint or hints.idempotent_hint
        )
        return Tool(
            tool.name,
            tool.description or tool.title or "",
            tool.input_schema,
            partial(self._call, tool.name, idempotent),
            source=self._name,
            idempotent=idempotent,
            stopped=None if self._settings.url else self._stop_call,
        )

    async def _stop_call(self, use: ToolUse) -> None:
        """A server need not heed a cancellation, so it is stopped, once its other calls are over."""
        for session in [each for each in self._open_sessions if use.idempotency_key in each.unanswered]:
            session.over.set()
            await session.closed.wait()

    async def _call(self, name: str, harmless_to_repeat: bool, use: ToolUse) -> Returned:
        if self._tokens is None:
            return await self._send(await self._current_session(), name, harmless_to_repeat, use)
        token = await self._tokens.token_for(use)
        session = _Session(token)
        self._tasks.start_soon(self._hold, session, None)
        try:
            # Text that was decoded from the answer, such as an embedded file, may still hold the token.
            result = await self._send(session, name, harmless_to_repeat, use)
            return replace(result, text=token.redact(result.text))
        except ToolError as error:
            raise type(error)(token.redact(str(error))) from None
        finally:
            session.over.set()

    async def _send(self, session: _Session, name: str, harmless_to_repeat: bool, use: ToolUse) -> Returned:
        client = await self._client(session)
        if session.over.is_set():
            raise ToolUnavailable(f"MCP server {self._name}: the session ended before the call was sent.")
        session.unanswered.add(use.idempotency_key)
        try:
            # The SDK's own time-out starts only once the request is written, which a hung server prevents.
            with session.in_use(), anyio.fail_after(self._settings.timeout):
                result = await client.call_tool(name, use.arguments, meta=self._meta(use))
        except TimeoutError as error:
            self._doubt(session, client)
            raise OutcomeUnknown(f"MCP server {self._name}: {self._describe(error)}") from error
        except MCPError as error:
            kind = kind_of_failure(error, harmless_to_repeat)
            if isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, httpx2.ConnectError):
                session.over.set()
            elif kind is not ToolUnavailable:
                self._doubt(session, client)
            raise kind(f"MCP server {self._name}: {self._describe(error)}") from error
        except Exception as error:
            raise OutcomeUnknown(f"MCP server {self._name} gave an answer that cannot be read.") from error
        session.unanswered.discard(use.idempotency_key)
        text = "".join(block.text for block in result.content if block.type == "text")
        if result.is_error:
            raise kind_of_tool_error(text, harmless_to_repeat)(text or "The tool failed and gave no reason.")
        return returned(text, result.meta or {})

    def _meta(self, use: ToolUse) -> types.RequestParamsMeta:
        meta: JsonObject = {IDEMPOTENCY_KEY: use.idempotency_key, **trace_headers()}
        if use.user and self._settings.share_user:
            meta[USER_KEY] = {"id": use.user.id, "roles": [*use.user.roles], "claims": use.user.claims}
        if use.callback_url:
            meta[CALLBACK_URL] = use.callback_url
        return cast(types.RequestParamsMeta, meta)

    async def _current_session(self) -> _Session:
        if probed := self._session.probed:
            await probed.wait()  # A call that is sent to a hung server has an unknown outcome too.
        if self._session.over.is_set():
            logger.warning("the session with MCP server %s has ended; connecting again", self._name)
            previous, self._session = self._session, _Session()
            self._start_soon(self._hold, self._session, previous)
        return self._session

    async def _client(self, session: _Session) -> Client:
        await session.settled.wait()
        if session.client:
            return session.client
        if session.denied and session.token:
            raise ToolError(f"MCP server {self._name} refused this user's token: {session.failure}")
        if session.denied and self._settings.token_from:
            raise ToolUnavailable(
                f"MCP server {self._name} refused to list its tools: {session.failure} token_from gives "
                "a token only for a call. Set token_env to a variable with a token that may list them."
            )
        verb = "could not be reached" if self._settings.url else "could not start"
        raise ToolUnavailable(f"MCP server {self._name} {verb}: {session.failure}")

    def _doubt(self, session: _Session, client: Client) -> None:
        if session.token is None and session.probed is None and not session.over.is_set():
            session.probed = anyio.Event()
            self._start_soon(self._probe, session, client, session.probed)

    async def _probe(self, session: _Session, client: Client, probed: anyio.Event) -> None:
        """Ends the session unless the server still lists its tools. Newer servers have no ping."""
        try:
            # As long as a call, because a server that does one thing at a time may only be busy.
            with anyio.fail_after(self._settings.timeout):
                await client.list_tools()
        except Exception as error:
            if not session.over.is_set():
                logger.warning("MCP server %s no longer works: %s", self._name, self._describe(error))
                session.over.set()
        finally:
            session.probed = None
            probed.set()

    async def _hold(self, session: _Session, previous: _Session | None) -> None:
        self._open_sessions.append(session)
        try:
            if previous and not self._settings.url:
                await previous.closed.wait()  # Its process may hold a lock or a port.
            dropped = await self._run(session)
            if dropped and not self._older_handshake:
                # Servers on some older SDKs exit on a request that they do not know, such as the first one.
                logger.info("MCP server %s dropped the connection; trying the older handshake", self._name)
                self._older_handshake = True
                await self._run(session)
            self._older_handshake &= session.client is not None or session.denied
        finally:
            session.over.set()
            session.settled.set()
            session.closed.set()
            self._open_sessions.remove(session)

    async def _run(self, session: _Session) -> bool:
        """Connects, and stays until the session is over. Returns whether the server dropped the handshake."""
        server = self._new_server(session)
        patience = max(self._settings.timeout, _MIN_START_TIMEOUT)
        cause: BaseException | None = None
        try:
            with anyio.move_on_after(patience) as scope:
                async with self._connect(server) as client:
                    if session.token is None:
                        session.tools = await list_tools(client)
                    if self._settings.token_from:
                        # An older server may take seconds to get past the newer handshake, on every call.
                        self._older_handshake = client.protocol_version not in MODERN_PROTOCOL_VERSIONS
                    scope.deadline = math.inf
                    session.client = client
                    session.settled.set()
                    await session.over.wait()
                    while session.calls:
                        await next(iter(session.calls)).wait()
                    scope.cancel()  # Only then does the SDK bound its goodbye.
        except Exception as error:
            cause = root_cause(error)
        if session.client:
            return False
        session.failure = self._describe(cause) if cause else f"no answer within {patience:g} s."
        if isinstance(server, HttpServer):
            session.failure = await server.diagnosis() or session.failure
            session.denied = server.denial is not None
        elif server.last_words:
            session.failure += f" Its last output: {server.last_words}"
        turned_away = cause and isinstance(
            cause.__cause__, BadStatus | httpx2.ConnectError | httpx2.ConnectTimeout
        )
        return isinstance(cause, ConnectionClosedError) and not turned_away

    def _new_server(self, session: _Session) -> HttpServer | StdioServer:
        settings = self._settings
        if settings.url:
            headers = httpx2.Headers(settings.headers)
            if settings.token_env and session.token is None:
                headers["Authorization"] = f"Bearer {self._agent.secret(settings.token_env)}"
            return HttpServer(settings.url, headers, session.token)

        def on_exit() -> None:
            if session.client:  # Before that, the handshake reports it.
                session.over.set()

        secrets = {name: self._agent.secret(name) or "" for name in settings.env_from}
        return StdioServer(self._name, settings, secrets, on_exit)

    @asynccontextmanager
    async def _connect(self, server: HttpServer | StdioServer) -> AsyncGenerator[Client]:
        async with AsyncExitStack() as stack:
            client = Client(
                await server.transport(stack) if isinstance(server, HttpServer) else server.transport(),
                client_info=_CLIENT_INFO,
                mode="legacy" if self._older_handshake else "auto",
                middleware=[self._read_leniently],
                cache=None,
                validate_tool_results=False,  # By then the tool has had its effect.
            )
            await stack.enter_async_context(client)
            if isinstance(server, HttpServer):
                server.connected = True
            yield client

    async def _read_leniently(self, request: MCPMessage[object], send: SendNext) -> JsonObject:
        result: JsonObject = await send(request)
        match request.method:
            case "tools/list":
                return usable_page(result, self._skipped)
            case "tools/call":
                return as_text_result(result)
            case _:
                return result

    def _describe(self, error: BaseException) -> str:
        match error:
            case TimeoutError():
                return f"no answer within {self._settings.timeout:g} s."
            case MCPError(__cause__=BadStatus() | httpx2.ConnectError() | httpx2.DecodingError() as cause):
                return f"{cause}."
            case ConnectionClosedError():
                return "the connection was lost." if self._settings.url else "its process ended."
            case OSError(filename=path) if path:
                return f"{error.strerror}: {path}."
            case _:
                return f"{str(error).rstrip('.') or type(error).__name__}."
