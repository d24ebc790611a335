"""What Streamable HTTP allows a server, or a gateway before it, to do. The server here is written by hand."""

import json
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.providers import serving
from tests.support.tools import offered, use_tool
from tiny_harness.agent.tools import servers
from tiny_harness.agent.tools.tool import OutcomeUnknown
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings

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
    "an event over the limit": lambda http: http.send(200, f"data: {'x' * 5000}\n\n", "text/event-stream"),
}


@pytest.mark.parametrize("answer", ANSWERS_THAT_SAY_NOTHING.values(), ids=ANSWERS_THAT_SAY_NOTHING)
async def test_a_call_that_arrived_and_got_no_result_may_have_had_its_effect(answer, monkeypatch):
    monkeypatch.setattr(servers, "MAX_MESSAGE_BYTES", 1000)
    async with shop(answer) as toolbox:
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
