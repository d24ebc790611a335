"""One kept session with an MCP server, opened again by the first call that finds it gone."""

import contextvars
import math
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import cast
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from pydantic_core import to_json

from tiny_harness.agent.tools.stdio import MAX_MESSAGE_BYTES, StdioServer
from tiny_harness.agent.tools.tool import OutcomeUnknown, Tool, ToolError, ToolUnavailable, ToolUse
from tiny_harness.config.addresses import is_loopback
from tiny_harness.config.settings import McpSettings, Settings
from tiny_harness.errors import root_cause
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.spans import trace_headers

logger = get_logger(__name__)

IDEMPOTENCY_KEY = "tiny-harness/idempotency-key"
_MIN_START_TIMEOUT = 30
# What an HTTP status says about the call. Any 5xx leaves open whether it had its effect.
_REFUSALS: dict[int, type[ToolError]] = {401: ToolError, 403: ToolError, 429: ToolUnavailable}
_GATEWAY_ERRORS = (502, 503, 504)


@dataclass
class _Session:
    client: Client | None = None
    tools: list[types.Tool] = field(default_factory=list[types.Tool])
    failure: str = "it was stopped"
    settled: anyio.Event = field(default_factory=anyio.Event)
    """Set once there is a client, or there will be none."""
    over: anyio.Event = field(default_factory=anyio.Event)


class McpServer:
    """Each session is held by a task of its own in `tasks`, as the SDK demands. Cancel them to stop."""

    def __init__(self, name: str, settings: McpSettings, agent: Settings, tasks: TaskGroup) -> None:
        self._name = name
        self._settings = settings
        self._agent = agent
        self._tasks = tasks
        # A session outlives the call that opens it, so it must not log under that call's task and trace.
        self._context = contextvars.copy_context()
        self._session = self._begin()

    async def tools(self) -> list[Tool]:
        """Waits for the first session. Raises `ToolUnavailable` if there is none."""
        await self._client(self._session)
        return [self._as_tool(tool) for tool in self._session.tools]

    def _as_tool(self, tool: types.Tool) -> Tool:
        hints = tool.annotations or types.ToolAnnotations()
        return Tool(
            tool.name,
            tool.description or tool.title or "",
            tool.input_schema,
            partial(self._call, tool.name),
            source=self._name,
            idempotent=bool(hints.read_only_hint or hints.idempotent_hint),
        )

    async def _call(self, name: str, use: ToolUse) -> str:
        if self._session.over.is_set():
            logger.warning("the session with MCP server %s has ended; connecting again", self._name)
            self._session = self._begin()
        session = self._session
        client = await self._client(session)
        meta = cast(types.RequestParamsMeta, {IDEMPOTENCY_KEY: use.idempotency_key, **trace_headers()})
        try:
            result = await client.call_tool(name, use.arguments, self._settings.timeout, meta=meta)
        except MCPError as error:
            kind = _kind_of(error)
            if isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, httpx2.ConnectError):
                session.over.set()
            raise kind(f"MCP server {self._name}: {self._describe(error)}") from error
        except Exception as error:
            raise OutcomeUnknown(f"MCP server {self._name} gave an answer that cannot be read.") from error
        if result.is_error:
            raise ToolError(_text_of(result) or "The tool failed and gave no reason.")
        return _text_of(result)

    def _begin(self) -> _Session:
        session = _Session()
        self._context.run(self._tasks.start_soon, self._hold, session)
        return session

    async def _client(self, session: _Session) -> Client:
        await session.settled.wait()
        if session.client is None:
            verb = "could not be reached" if self._settings.url else "could not start"
            raise ToolUnavailable(f"MCP server {self._name} {verb}: {session.failure}")
        return session.client

    async def _hold(self, session: _Session) -> None:
        secrets = {name: self._agent.secret(name) or "" for name in self._settings.env_from}
        child = StdioServer(self._name, self._settings, secrets, on_exit=session.over.set)
        patience = max(self._settings.timeout, _MIN_START_TIMEOUT)
        try:
            with anyio.move_on_after(patience) as starting:
                async with self._connect(child, session) as client:
                    session.tools = await _list_tools(client)
                    starting.deadline = math.inf
                    session.client = client
                    session.settled.set()
                    await session.over.wait()
            session.failure = f"no answer within {patience:g} s."
        except Exception as error:
            session.failure = self._describe(root_cause(error))
        finally:
            if child.last_words:
                session.failure += f" Its last output: {child.last_words}"
            session.over.set()
            session.settled.set()

    @asynccontextmanager
    async def _connect(self, child: StdioServer, session: _Session) -> AsyncGenerator[Client]:
        async with AsyncExitStack() as stack:
            if url := self._settings.url:
                transport = streamable_http_client(
                    url,
                    http_client=await stack.enter_async_context(self._http_client(url, session)),
                    max_sse_event_size=MAX_MESSAGE_BYTES,
                    keep_open_on_network_error=True,
                )
            else:
                transport = child.transport()
            about_us = types.Implementation(name="tiny-harness", version=version("tiny-harness"))
            # A result is checked only after the tool has had its effect, so it is better passed on as it is.
            client = Client(transport, client_info=about_us, cache=None, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    def _http_client(self, url: str, session: _Session) -> httpx2.AsyncClient:
        headers = httpx2.Headers(self._settings.headers)
        if self._settings.token_env:
            headers["Authorization"] = f"Bearer {self._agent.secret(self._settings.token_env)}"
        return httpx2.AsyncClient(
            headers=headers,
            timeout=httpx2.Timeout(10, read=None),  # Each call has its own bound.
            limits=httpx2.Limits(max_connections=None),
            verify=httpx2.create_ssl_context(),  # It reads SSL_CERT_FILE, for loopback too.
            trust_env=not is_loopback(urlsplit(url).hostname or ""),  # A proxy would see the token.
            event_hooks={"response": [partial(_keep_status, session)]},
        )

    def _describe(self, error: BaseException) -> str:
        match error:
            case RequestTimeoutError():
                return f"no answer within {self._settings.timeout:g} s."
            case MCPError(__cause__=_Status() | httpx2.ConnectError() as cause):
                return f"{cause}."
            case ConnectionClosedError():
                return "the connection was lost." if self._settings.url else "its process ended."
            case OSError(filename=path) if path:
                return f"{error.strerror}: {path}."
            case _:
                return f"{str(error).rstrip('.') or type(error).__name__}."


class _Status(httpx2.RequestError):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"it answered HTTP {response.status_code} {response.reason_phrase}".rstrip())
        self.kind = _REFUSALS.get(response.status_code, OutcomeUnknown)


async def _keep_status(session: _Session, response: httpx2.Response) -> None:
    """The SDK would report all of these as one error that names no status."""
    # While connecting, a 500 may be an older server's answer to the probe, which the SDK gets past.
    broken = response.is_server_error if session.client else response.status_code in _GATEWAY_ERRORS
    if response.request.method == "POST" and (broken or response.status_code in _REFUSALS):
        raise _Status(response)


def _kind_of(error: MCPError) -> type[ToolError]:
    match error:
        case MCPError(__cause__=_Status(kind=kind)):
            return kind
        case MCPError(__cause__=httpx2.ConnectError() | httpx2.ConnectTimeout() as cause):
            # A GET is an attempt to resume the answer, so the call itself had arrived.
            return ToolUnavailable if cause.request.method == "POST" else OutcomeUnknown
        case SessionNotFoundError():
            return ToolUnavailable
        case RequestTimeoutError() | MCPError(code=types.CONNECTION_CLOSED | types.PARSE_ERROR):
            return OutcomeUnknown
        case _:
            return ToolError


async def _list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    # An empty cursor is valid. A server that means the end by it only repeats its first page.
    tools: dict[str, types.Tool] = {}
    followed: set[str | None] = set()
    cursor = None
    while cursor not in followed:
        followed.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor
    return list(tools.values())


def _text_of(result: types.CallToolResult) -> str:
    parts = [_block_text(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(to_json(result.structured_content).decode())
    return "\n".join(parts)


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"[{block.name}]({block.uri})"
        case _:
            return f"[The tool also returned {block.type} content, which cannot be shown as text.]"
