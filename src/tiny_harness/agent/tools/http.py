"""An MCP server at a URL.

The SDK speaks Streamable HTTP. It hides the status of a failure, which is what tells whether a call ran, so
each response is inspected here first.
"""

import re
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import cache, partial
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client import Transport
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from tiny_harness.agent.tools.lines import MAX_MESSAGE_BYTES, LineTooLong, whole_lines, without_half_pairs
from tiny_harness.agent.tools.tokens import Token
from tiny_harness.config.addresses import is_loopback

# The protocol asks for 404 when a session is gone. Servers on older SDKs answer with one of these.
_SESSION_MAY_BE_GONE = (400, 401, 410, 422)
# Any other status may be an older server's answer to `server/discover`, which the SDK gets past.
_ENDS_A_HANDSHAKE = (429, 502, 503, 504)
_ACCESS_DENIED = (401, 403)
_SESSION_CHECK = {"jsonrpc": "2.0", "id": "session-check", "method": "tools/list"}
_OUR_OWN = "tiny_harness.check"
_CHECK_SECONDS = 3


class BadStatus(httpx2.RequestError):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"it answered HTTP {response.status_code} {response.reason_phrase}".rstrip())
        self.status = response.status_code


class HttpServer:
    """One connection to a server. Set `connected` when the handshake is over.

    A call's `token` goes with every request of the connection, and is removed from every answer.
    """

    def __init__(self, url: str, headers: httpx2.Headers, token: Token | None) -> None:
        self._url = url
        self._headers = headers.copy()
        self._token = token
        if token:
            self._headers["Authorization"] = f"Bearer {token.value}"
        self._last_status: BadStatus | None = None
        self.denial: BadStatus | None = None
        """Set if the last request was refused for its token, or for the lack of one."""
        self.connected = False

    async def transport(self, stack: AsyncExitStack) -> Transport:
        client = await stack.enter_async_context(self._new_client())
        client.event_hooks["response"].append(partial(self._inspect, client))
        return streamable_http_client(
            self._url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )

    async def diagnosis(self) -> str | None:
        """Why the handshake failed, where that is more than the SDK can tell."""
        if self.denial:
            return f"{self.denial}."
        # A connection for one call follows one that listed the tools, so the transport is the right one.
        if not self._token and await self._speaks_the_old_transport():
            return (
                "it speaks the deprecated HTTP+SSE transport. Give its Streamable HTTP url, which often ends "
                "in /mcp, or launch a bridge such as mcp-remote as the command."
            )
        return self._last_status and f"{self._last_status}."

    def _new_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._headers,
            timeout=httpx2.Timeout(10, read=None),  # Each call has its own bound.
            limits=httpx2.Limits(max_connections=None),
            verify=_tls_context(),
            trust_env=not is_loopback(urlsplit(self._url).hostname or ""),  # A proxy would see the token.
        )

    async def _inspect(self, client: httpx2.AsyncClient, response: httpx2.Response) -> None:
        if _OUR_OWN in response.request.extensions:
            return
        if self._token:
            response.extensions["reason_phrase"] = self._token.redact(response.reason_phrase).encode()
        if response.request.method == "POST":
            await self._check_status(client, response)
        response.stream = _MendedBody(response, self._token)
        response.headers.pop("content-encoding", None)

    async def _check_status(self, client: httpx2.AsyncClient, response: httpx2.Response) -> None:
        status = response.status_code
        self.denial = BadStatus(response) if status in _ACCESS_DENIED else None
        if not self.connected:
            self._last_status = BadStatus(response) if response.is_error else None
            if status in _ENDS_A_HANDSHAKE:
                raise BadStatus(response)
        elif status in _SESSION_MAY_BE_GONE and await _session_is_refused(client, response):
            response.status_code = 404
        elif status == 400 and "json" in response.headers.get("content-type", ""):
            return  # The SDK reads the JSON-RPC error in it.
        elif response.is_error and status != 404:
            raise BadStatus(response)

    async def _speaks_the_old_transport(self) -> bool:
        """Such a server answers a GET with a stream whose first event is named endpoint."""
        with anyio.move_on_after(_CHECK_SECONDS), suppress(httpx2.RequestError, LineTooLong):
            async with (
                self._new_client() as client,
                client.stream("GET", self._url, headers={"accept": "text/event-stream"}) as response,
            ):
                async for lines in whole_lines(response.aiter_bytes()):
                    if event := re.search(r"^event: ?(\S*)", lines, re.MULTILINE):
                        return event[1] == "endpoint"
        return False


@cache
def _tls_context() -> ssl.SSLContext:
    """Shared, as making one takes too long to do for each call. It reads SSL_CERT_FILE, for loopback too."""
    return httpx2.create_ssl_context()


async def _session_is_refused(client: httpx2.AsyncClient, refusal: httpx2.Response) -> bool:
    """Whether a harmless request in that session gets the same status, so the call was not the cause."""
    sent = refusal.request.headers
    if MCP_SESSION_ID not in sent:
        return False
    headers = {name: value for name, value in sent.items() if name != "content-length"}
    with anyio.move_on_after(_CHECK_SECONDS), suppress(httpx2.RequestError):
        async with client.stream(
            "POST", refusal.url, json=_SESSION_CHECK, headers=headers, extensions={_OUR_OWN: True}
        ) as response:
            return response.status_code == refusal.status_code
    return False


class _MendedBody(httpx2.AsyncByteStream):
    """A response's body, decompressed, bounded and mended as a launched server's output is."""

    def __init__(self, response: httpx2.Response, token: Token | None) -> None:
        self._token = token
        self._original = httpx2.Response(
            response.status_code, headers=response.headers.copy(), stream=response.stream
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for lines in whole_lines(self._original.aiter_bytes()):
                text = without_half_pairs(lines)
                # The SDK puts what it reads in its own log and spans, so it must not see an echoed token.
                yield (self._token.redact_json(text) if self._token else text).encode()
        except LineTooLong as error:
            raise httpx2.DecodingError(str(error)) from None

    async def aclose(self) -> None:
        await self._original.aclose()
