"""What Streamable HTTP allows a server, or a gateway before it, to do. The server here is written by hand."""

import gzip
import json
import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler

import anyio
import pytest

from tests.support.plain_mcp_server import answer
from tests.support.providers import serving
from tests.support.tools import offered, use_tool
from tiny_harness.agent.tools import lines
from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolError, ToolUnavailable
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings
from tiny_harness.errors import HarnessError

ONE_PAGE = {None: ("refund", None)}


@asynccontextmanager
async def shop(answer_call=None, pages=ONE_PAGE):
    """`pages` maps a cursor to the one tool of its page and the next cursor."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            match request["method"]:
                case "initialize":
                    result = {
                        "protocolVersion": "2025-11-25",
                        "capabilities": {"tools": {}},
                        "serverInfo": {"name": "shop", "version": "1"},
                    }
                case "tools/list":
                    name, cursor = pages[request.get("params", {}).get("cursor")]
                    tool = {"name": name, "inputSchema": {"type": "object"}}
                    result = {"tools": [tool], "nextCursor": cursor}
                case "tools/call":
                    return answer_call(self)
                case _:  # An old server may crash on a newer client's probe.
                    return self.send(500 if "id" in request else 202)
            reply = {"jsonrpc": "2.0", "id": request["id"], "result": result}
            return self.send(200, json.dumps(reply), "application/json")

        def send(self, status, body="", content_type="text/plain"):
            self.send_response(status)
            self.send_header("content-type", content_type)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    with serving(Handler) as url:
        async with open_toolbox(Settings(mcp={"shop": {"url": url}})) as toolbox:
            yield toolbox


def dies_in_a_resumable_stream(http):
    http.server.shutdown()
    http.server.socket.close()
    http.send(200, "id: 1\nretry: 10\ndata: \n\n", "text/event-stream")


ANSWERS_THAT_SAY_NOTHING = {
    "resuming is refused": dies_in_a_resumable_stream,
    "500": lambda http: http.send(500, "Internal Server Error"),
    "a gateway's own status": lambda http: http.send(524, "A timeout occurred"),
    "a gateway's time-out as a 4xx": lambda http: http.send(408),
    "accepted, with no result": lambda http: http.send(202),
    "a web page": lambda http: http.send(200, "<p>OK</p>", "text/html"),
    "an event over the limit": lambda http: http.send(200, f"data: {'x' * 5000}\n\n", "text/event-stream"),
}


@pytest.mark.parametrize("answer_call", ANSWERS_THAT_SAY_NOTHING.values(), ids=ANSWERS_THAT_SAY_NOTHING)
async def test_a_call_that_arrived_and_got_no_result_may_have_had_its_effect(answer_call, monkeypatch):
    monkeypatch.setattr(lines, "MAX_MESSAGE_BYTES", 1000)
    async with shop(answer_call) as toolbox:
        with pytest.raises(OutcomeUnknown, match="MCP server shop"):
            await use_tool(toolbox, "refund")


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: ("a", ""), "": ("b", "next"), "next": ("c", None)}, ["a", "b", "c"]),
        ({None: ("a", ""), "": ("a", "")}, ["a"]),
    ],
    ids=["a cursor", "meant as the end"],
)
async def test_an_empty_cursor_is_followed_once(pages, names):
    async with shop(pages=pages) as toolbox:
        assert offered(toolbox) == names


async def test_a_loopback_server_is_not_reached_through_a_proxy(monkeypatch):
    with serving(BaseHTTPRequestHandler) as refusing_proxy:
        monkeypatch.setenv("http_proxy", refusing_proxy)
        monkeypatch.setenv("no_proxy", "")
        async with shop() as toolbox:
            assert offered(toolbox) == ["refund"]


class Shop:
    """A server with sessions. One that it does not know gets `refusal`: a status and a body."""

    def __init__(
        self, refusal=(404, ""), wrap=lambda text: ({"content-type": "application/json"}, text.encode())
    ):
        self.refusal, self.wrap = refusal, wrap
        self.session, self.calls = 1, 0
        self.on_call = lambda: None

    @asynccontextmanager
    async def toolbox(self, **settings):
        shop = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                status, headers, body = shop.handle(request, self.headers["mcp-session-id"])
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *args):
                pass

        with serving(Handler) as url:
            async with open_toolbox(Settings(mcp={"shop": {"url": url, **settings}})) as toolbox:
                yield toolbox

    def handle(self, request, session):
        if request["method"] != "initialize" and session != str(self.session):
            return self.refusal[0], {"content-type": "application/json"}, self.refusal[1].encode()
        if "id" not in request:
            return 202, {}, b""
        if request["method"] == "tools/call":
            self.calls += 1
            if status := self.on_call():
                return status, {}, b""
        headers, body = self.wrap(answer(request))
        return 200, headers | {"mcp-session-id": str(self.session)}, body


NO_SESSION = json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No session"}})


@pytest.mark.parametrize(
    "refusal",
    [(404, ""), (400, "No valid session ID"), (400, NO_SESSION), (401, "Session not found")],
    ids=str,
)
async def test_calls_to_a_server_that_lost_our_session_are_safe_to_send_again(refusal):
    server = Shop(refusal)
    async with server.toolbox() as toolbox:
        server.session += 1
        with pytest.raises(ToolUnavailable):
            await use_tool(toolbox, "refund")
        assert "pid" in await use_tool(toolbox, "refund")
    assert server.calls == 1


async def test_a_lost_session_that_is_reported_with_200_is_replaced_too():
    server = Shop((200, NO_SESSION))
    async with server.toolbox() as toolbox:
        server.session += 1
        with pytest.raises(OutcomeUnknown):
            await use_tool(toolbox, "refund")
        assert "pid" in await use_tool(toolbox, "refund")


@pytest.mark.parametrize("status", [400, 401, 413])
async def test_a_call_that_is_refused_in_a_live_session_is_not_sent_again(status):
    server = Shop()
    server.on_call = lambda: status
    async with server.toolbox() as toolbox:
        with pytest.raises(ToolError, match=f"HTTP {status}") as raised:
            await use_tool(toolbox, "refund")
    assert raised.type is ToolError


async def test_a_call_in_flight_keeps_its_result_when_another_finds_the_session_gone():
    server, arrived, release, results = Shop(), threading.Event(), threading.Event(), []

    def hold():
        arrived.set()
        release.wait(30)

    async def slow_refund():
        results.append(await use_tool(toolbox, "refund"))

    server.on_call = hold
    async with server.toolbox(timeout=10) as toolbox, anyio.create_task_group() as tasks:
        tasks.start_soon(slow_refund)
        await anyio.to_thread.run_sync(arrived.wait, 30)
        server.session, server.on_call = 2, lambda: None
        with pytest.raises(ToolUnavailable):
            await use_tool(toolbox, "refund")
        await use_tool(toolbox, "refund")
        release.set()
    assert "pid" in results[0]


BODIES = {
    "JSON": lambda text: ({"content-type": "application/json"}, text.encode()),
    "events": lambda text: ({"content-type": "text/event-stream"}, f"data: {text}\r\n\r\n".encode()),
    "gzip": lambda text: (
        {"content-type": "application/json", "content-encoding": "gzip"},
        gzip.compress(text.encode()),
    ),
    "Latin-1": lambda text: (
        {"content-type": "application/json"},
        text.replace("\\ud83d", "é").encode("latin-1"),
    ),
}


@pytest.mark.parametrize("wrap", BODIES.values(), ids=BODIES)
async def test_a_broken_character_does_not_cost_the_result(wrap):
    async with Shop(wrap=wrap).toolbox() as toolbox:
        result = {"content": [{"type": "text", "text": "Paid ½"}]}
        assert await use_tool(toolbox, "refund", result=result) == "Paid \ufffd"


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (b"event: endpoint\r\ndata: /messages\r\n\r\n", "deprecated HTTP.SSE transport"),
        (b"Hello", "HTTP 405"),
    ],
)
async def test_a_url_that_does_not_speak_streamable_http_is_explained(greeting, cause):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_error(405)

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(greeting)

    with serving(Handler) as url, pytest.raises(HarnessError, match=cause):
        async with open_toolbox(Settings(mcp={"shop": {"url": url}})):
            pass


async def test_a_body_over_the_limit_is_not_read(monkeypatch):
    monkeypatch.setattr(lines, "MAX_MESSAGE_BYTES", 1000)
    async with Shop().toolbox() as toolbox:
        with pytest.raises(OutcomeUnknown, match="it sent a message of over"):
            await use_tool(toolbox, "refund", padding="x" * 5000)
