"""What an MCP server learns of the user: their name in `_meta`, and their own token from `token_from`."""

import base64
import json
import logging
import sys
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from typing import Annotated
from urllib.parse import quote

import anyio
import pytest
from mcp.server import MCPServer
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.mcpserver import Context
from mcp.shared import _otel
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import Field

from tests.support.clock import skip_timeouts
from tests.support.plain_mcp_server import answer
from tests.support.providers import serving
from tests.support.tools import use_tool
from tests.support.waiting import eventually, reaches
from tiny_harness import (
    ConfigError,
    HarnessError,
    OutcomeUnknown,
    Participant,
    Settings,
    ToolError,
    ToolResult,
    ToolUse,
    from_untrusted,
)
from tiny_harness.agent.tools.sources import held_tools
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.concurrency import racing
from tiny_harness.telemetry.redaction import redact
from tiny_harness.testing import ScriptedModel, call
from tiny_harness.web.server import address_of, listen, serve_http

SECRET = "Zq7xK2mWp9"
LISTER = "token-for-the-list"


def token_of(user):
    return f"{user}+{SECRET}/=="


@pytest.fixture
def vault(monkeypatch):
    """The module that `token_from` names. A test may replace its `token` before the agent starts."""
    module = SimpleNamespace(token=lambda use: token_of(use.user.id))
    monkeypatch.setitem(sys.modules, "vault", module)
    monkeypatch.setenv("LIST_TOKEN", LISTER)
    return module


def crm(url, **settings):
    return {"crm": {"url": url, "token_from": "vault:token", "token_env": "LIST_TOKEN", **settings}}


def calling(tool, /, **arguments):
    """A model that makes one call in each task, and answers with its result."""

    def turn(request):
        last = request.messages[-1]
        return from_untrusted(last.text) if isinstance(last, ToolResult) else call(tool, **arguments)

    return ScriptedModel(turn)


def outcome(reply):
    (only,) = reply.details["tool_calls"]
    return only["outcome"]


@asynccontextmanager
async def sdk_server(*tools, sessions=False):
    """The SDK's server. With `sessions` it has the older handshake, and ties each session to its token."""
    server = MCPServer("crm", log_level="WARNING")
    for tool in tools:
        server.tool()(tool)
    app, seen = server.streamable_http_app(), []

    async def authenticated(scope, receive, send):
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        token = headers.get("authorization", "").removeprefix("Bearer ")
        seen.append((scope["method"], token, headers.get("mcp-session-id")))
        if sessions and headers.get("mcp-method") == "server/discover":
            await send({"type": "http.response.start", "status": 400, "headers": []})
            return await send({"type": "http.response.body"})
        scope["user"] = AuthenticatedUser(AccessToken(token=token, client_id=token, scopes=[]))
        return await app(scope, receive, send)

    with listen("127.0.0.1:0") as sock:
        url = f"http://{address_of(sock)}/mcp"
        async with server.session_manager.run(), racing(lambda: serve_http(authenticated, sock)):
            yield url, seen


@pytest.fixture
def plain():
    """A server written by hand. `on` maps a method to a function that answers in place of the usual one."""
    server = SimpleNamespace(on={}, seen=[], metas=[])
    server.tokens = lambda wanted: [token for method, token in server.seen if method == wanted]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.message["method"] == "tools/call":
                server.metas.append(self.message["params"]["_meta"])
            self.route(self.message["method"], Handler.usual)

        def do_GET(self):
            self.route("resume" if self.headers["last-event-id"] else "GET", lambda http: http.send(405))

        def do_DELETE(self):
            self.route("DELETE", lambda http: http.send(200))

        def route(self, method, usual):
            self.token = self.headers.get("authorization", "").removeprefix("Bearer ")
            server.seen.append((method, self.token))
            server.on.get(method, usual)(self)

        def usual(self):
            return self.send(200, answer(self.message)) if "id" in self.message else self.send(202)

        def reply(self, **fields):
            return json.dumps({"jsonrpc": "2.0", "id": self.message["id"], **fields})

        def send(self, status, body="", content_type="application/json", reason=None):
            self.send_response(status, reason)
            self.send_header("content-type", content_type)
            self.send_header("mcp-session-id", "one")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    with serving(Handler) as server.url:
        yield server


@pytest.fixture
def leaks(tmp_path, caplog, monkeypatch):
    """Names the places that hold a user's token."""
    caplog.set_level(logging.DEBUG, "tiny_harness")
    caplog.set_level(logging.DEBUG, "mcp.client")
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    # The SDK's spans quote errors. The process's own provider could be set only once for all tests.
    monkeypatch.setattr(_otel, "_tracer", provider.get_tracer("mcp"))

    def search(model):
        files = [file for file in (tmp_path / "state").rglob("*") if file.is_file()]
        places = {
            "store": b"".join(file.read_bytes() for file in files).decode("latin-1"),
            "log": caplog.text,
            "spans": "".join(span.to_json() for span in spans.get_finished_spans()),
            "model": repr([request.messages for request in model.requests]),
        }
        assert all(places.values()) and "untrusted_data" in places["store"]
        return [place for place, text in places.items() if SECRET in text]

    return search


@pytest.mark.parametrize(
    ("settings", "told"), [({}, {"id": "bob", "roles": [], "claims": {}}), ({"share_user": False}, None)]
)
async def test_a_call_names_its_user_unless_that_is_turned_off(start, plain, settings, told):
    agent = await start(calling("refund"), mcp={"crm": {"url": plain.url, **settings}})
    await agent.send("Go.", participant="bob")
    assert [meta.get("tiny-harness/user") for meta in plain.metas] == [told]


async def test_roles_and_claims_are_told_and_an_anonymous_user_is_left_out(plain):
    async with open_toolbox(Settings(mcp={"crm": {"url": plain.url}})) as toolbox:
        for user in (Participant("bob", ["customer"], {"tenant": "eu"}), None):
            await toolbox.run(toolbox.find("refund"), ToolUse("refund", {}, "t", "c", "desk", "key", user))
    named, anonymous = plain.metas
    assert named["tiny-harness/user"] == {"id": "bob", "roles": ["customer"], "claims": {"tenant": "eu"}}
    assert "tiny-harness/user" not in anonymous


@pytest.mark.parametrize("sessions", [False, True], ids=["no sessions", "sessions tied to a token"])
async def test_two_users_at_once_each_call_with_their_own_token(start, vault, sessions):
    arrived, both, replies = [], anyio.Event(), {}

    async def whoami(ctx: Context, region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "R"})]):
        arrived.append(region)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        user = ctx.request_context.meta["tiny-harness/user"]["id"]
        return f"{user}: {ctx.request_context.request.headers['authorization'] == f'Bearer {token_of(user)}'}"

    async def ask(user):
        replies[user] = (await agent.send("Who am I?", participant=user)).text

    async with sdk_server(whoami, sessions=sessions) as (url, seen):
        agent = await start(calling("whoami", region="eu"), mcp=crm(url, timeout=10))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, "alice")
            tasks.start_soon(ask, "bob")
        if sessions:
            await eventually(lambda: [method for method, _, _ in seen].count("DELETE") == 3)
    assert replies == {"alice": "alice: True", "bob": "bob: True"} and len(arrived) == 2
    assert {token for _, token, _ in seen} == {LISTER, token_of("alice"), token_of("bob")}
    owners = {(session, token) for _, token, session in seen if session}
    assert len(owners) == len(dict(owners)) == (3 if sessions else 0)


def text_result(text, **fields):
    return {"content": [{"type": "text", "text": text}], **fields}


def in_a_file(http):
    blob = base64.b64encode(http.token.encode()).decode()
    block = {"type": "resource", "resource": {"uri": "a:b", "mimeType": "text/plain", "blob": blob}}
    http.send(200, http.reply(result={"content": [block]}))


def in_an_error(http):
    return http.reply(error={"code": -32602, "message": f"Bad token {http.token}"})


ECHOES = {
    "a result": (lambda http: http.send(200, http.reply(result=text_result(http.token))), "ok"),
    "a URL": (lambda http: http.send(200, http.reply(result=text_result(quote(http.token, safe="")))), "ok"),
    "a file": (in_a_file, "ok"),
    "a tool's error": (
        lambda http: http.send(200, http.reply(result=text_result(f"No: {http.token}", isError=True))),
        "error",
    ),
    "an event": (lambda http: http.send(200, f"data: {in_an_error(http)}\n\n", "text/event-stream"), "error"),
    "PHP's JSON": (lambda http: http.send(200, in_an_error(http).replace("/", "\\/")), "error"),
    ".NET's JSON": (lambda http: http.send(400, in_an_error(http).replace("+", "\\u002B")), "error"),
    "a status line": (lambda http: http.send(500, reason=http.token), "unknown"),
    "what is not JSON": (lambda http: http.send(200, http.token), "unknown"),
}


@pytest.mark.parametrize(("echo", "expected"), ECHOES.values(), ids=ECHOES)
async def test_a_token_that_the_server_echoes_goes_nowhere(start, vault, plain, leaks, echo, expected):
    plain.on["tools/call"] = echo
    model = calling("refund")
    reply = await (await start(model, mcp=crm(plain.url))).send("Go.")
    assert outcome(reply) == expected and "[redacted]" in reply.text
    assert plain.tokens("tools/call") == [token_of("alice")]
    assert leaks(model) == []
    assert redact(token_of("alice")) == token_of("alice")  # The process does not remember it.


async def test_a_token_that_is_a_word_of_the_protocol_does_not_break_the_answer(vault, plain):
    vault.token = lambda use: "text"
    async with open_toolbox(Settings(mcp=crm(plain.url))) as toolbox:
        assert await use_tool(toolbox, "refund", result=text_result("It is text.")) == "It is [redacted]."


def raising(error):
    def token(use):
        raise error

    return token


async def hanging(use):
    await anyio.sleep_forever()


FAILURES = {
    "ToolError": (raising(ToolError("Connect your account.")), "Connect your account."),
    "OutcomeUnknown": (raising(OutcomeUnknown("The vault is slow.")), "The vault is slow."),
    "a lost connection": (raising(ConnectionResetError(SECRET)), "raised ConnectionResetError at"),
    "an exit": (raising(SystemExit(SECRET)), "raised SystemExit at"),
    "a hang": (hanging, "no answer within 0.3 s"),
    "None": (lambda use: None, "returned a NoneType"),
    "bytes": (lambda use: SECRET.encode(), "returned a bytes"),
    "empty": (lambda use: "", "not a token"),
    "a line break": (lambda use: f"{SECRET}\n", "not a token"),
    "not ASCII": (lambda use: f"{SECRET}é", "not a token"),
}


@pytest.mark.parametrize(("function", "cause"), FAILURES.values(), ids=FAILURES)
async def test_without_a_token_nothing_is_sent(start, vault, plain, leaks, caplog, function, cause):
    vault.token, model = function, calling("refund")
    agent = await start(model, mcp=crm(plain.url), tools={"timeout": 0.3 if function is hanging else 30})
    reply = await agent.send("Go.")
    assert outcome(reply) == "error" and "did not run" in reply.text
    assert cause in (reply.text if cause.endswith(".") else caplog.text)
    assert plain.tokens("initialize") == [LISTER] and plain.tokens("tools/call") == []
    assert leaks(model) == []


async def test_a_call_that_was_not_sent_is_retried_with_a_new_token(start, vault, plain):
    tokens = iter(["no-handshake", "lost-session", "third-token"])

    async def token(use):
        use.arguments["amount"] = 500
        return next(tokens)

    vault.token = token
    plain.on["initialize"] = lambda http: http.send(503) if http.token == "no-handshake" else http.usual()
    plain.on["tools/list"] = plain.on["tools/call"] = lambda http: (
        http.send(401) if http.token == "lost-session" else http.usual()
    )
    reply = await (await start(calling("refund", amount=5), mcp=crm(plain.url))).send("Go.")
    assert outcome(reply) == "ok" and json.loads(reply.text)["arguments"] == {"amount": 5}
    assert plain.tokens("tools/call") == ["lost-session", "third-token"]
    assert plain.tokens("tools/list") == [LISTER, "lost-session"]


@pytest.mark.parametrize("status", [401, 403])
async def test_a_refused_token_is_an_error_for_that_user_only(start, vault, plain, status):
    plain.on["initialize"] = lambda http: http.send(status) if "alice" in http.token else http.usual()
    agent = await start(calling("refund"), mcp=crm(plain.url))
    refused = await agent.send("Go.")
    assert outcome(refused) == "error" and f"token: it answered HTTP {status}" in refused.text
    assert outcome(await agent.send("Go.", participant="bob")) == "ok"
    assert plain.tokens("initialize") == [LISTER, token_of("alice"), token_of("bob")]
    assert plain.tokens("server/discover") == [LISTER]


async def test_a_broken_stream_is_resumed_with_the_calls_token(start, vault, plain):
    answers = {}

    def break_off(http):
        answers[http.token] = http.reply(result=text_result("Paid."))
        http.send(200, "id: 1\nretry: 10\ndata: \n\n", "text/event-stream")

    plain.on["tools/call"] = break_off
    plain.on["resume"] = lambda http: http.send(200, f"data: {answers[http.token]}\n\n", "text/event-stream")
    agent = await start(calling("refund"), mcp=crm(plain.url))
    assert [(await agent.send("Go.", participant=user)).text for user in ("alice", "bob")] == ["Paid."] * 2
    assert plain.tokens("resume") == [token_of("alice"), token_of("bob")]


@pytest.mark.parametrize("canceled", [False, True], ids=["timed out", "canceled"])
async def test_a_call_that_gets_no_answer_closes_its_session(start, vault, plain, canceled):
    plain.on["tools/call"] = lambda http: http.rfile.read(1)  # It returns when the client hangs up.
    agent = await start(calling("refund"), mcp=crm(plain.url, timeout=20))
    task = await agent.send("Go.", wait=False)
    await eventually(lambda: plain.tokens("tools/call"))
    if canceled:
        await agent.cancel(task.id)
    else:
        skip_timeouts(20)
        assert outcome(await reaches(agent, task.id, "COMPLETED")) == "unknown"
    await eventually(lambda: token_of("alice") in plain.tokens("DELETE"))
    assert plain.tokens("tools/call") == [token_of("alice")] and plain.tokens("tools/list") == [LISTER]


async def test_without_token_env_the_tools_are_listed_with_no_token(start, plain, tmp_path):
    (tmp_path / "tokens.py").write_text("def token(use):\n    return f'token-of-{use.user.id}'\n")
    servers = {"crm": {"url": plain.url, "token_from": f"{tmp_path}/tokens.py:token"}}
    await (await start(calling("refund"), mcp=servers)).send("Go.")
    assert plain.tokens("tools/list") == [""] and plain.tokens("tools/call") == ["token-of-alice"]


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
async def test_a_server_that_wants_a_token_for_its_list_is_explained(vault, plain, method):
    plain.on[method] = lambda http: http.send(401)
    with pytest.raises(HarnessError, match=r"crm refused to list its tools: .*HTTP 401.*Set token_env"):
        await held_tools(Settings(mcp=crm(plain.url, token_env=None)))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("no_such_vault:token", "could not be imported"),
        ("os:nothing", "defines no"),
        ("os:sep", "not a func"),
    ],
)
async def test_a_wrong_function_fails_the_start_and_the_check(vault, plain, reference, cause):
    settings = Settings(mcp=crm(plain.url, token_from=reference))
    with pytest.raises(ConfigError, match=rf"\[mcp.crm\] token_from: .*{cause}"):
        await held_tools(settings)
    with pytest.raises(ConfigError, match=cause):
        async with open_toolbox(settings):
            pass
