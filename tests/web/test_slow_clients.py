"""Clients that hold connections, never finish a body, or never read."""

import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import anyio
import httpx
import psutil
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tests.support.a2a import Puppet, calling, http_client, message, rpc
from tests.support.hosts import hosting
from tests.support.sockets import connect, head, read_some, read_to_end, status_of
from tests.support.waiting import eventually
from tiny_harness.testing import ScriptedModel
from tiny_harness.web import connections, shares, transfer

HUGE = 32 * 1024 * 1024  # More than the kernel buffers for a connection.


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(connect(*arguments))


@pytest.fixture
async def url(monkeypatch):
    """A server that takes three connections. `/wait` answers only with its headers."""

    async def huge(request):
        return Response(bytes(HUGE))

    async def hello(request):
        return PlainTextResponse("hello")

    async def wait(request):
        async def respond(scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            while (await receive())["type"] != "http.disconnect":
                pass

        return respond

    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    routes = [Route("/huge", huge), Route("/hello", hello), Route("/wait", wait)]
    async with hosting(lambda url: Starlette(routes=routes)) as url:
        yield url


def held_at(url):
    """The connections for which the server has a descriptor."""
    return [c for c in psutil.Process().net_connections() if c.laddr.port == urlsplit(url).port and c.raddr]


async def test_a_client_that_stops_reading_is_cut_off(url, opened, monkeypatch):
    monkeypatch.setattr(transfer, "WRITE_SECONDS", 0.2)
    client = opened(url, head("/huge"))
    assert await status_of(client) == 200
    await eventually(lambda: not held_at(url))
    assert len(await read_to_end(client)) < HUGE / 2


async def test_a_client_that_reads_gets_all_of_a_long_answer(url):
    async with http_client(url) as http:
        assert (await http.get("/huge")).content == bytes(HUGE)


async def test_a_connection_past_the_cap_is_told_so(url, opened, caplog):
    busy = [opened(url, head("/wait")) for _ in range(3)]
    assert [await status_of(client) for client in busy] == [200] * 3
    async with http_client(url) as http:
        for _ in range(3):
            refusal = await http.get("/hello")
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "3 connections" in refusal.json()["error"]["message"]
        assert caplog.text.count("throttling new connections") == 1
        busy[0].close()
        await eventually(lambda: len(held_at(url)) == 2)
        assert (await http.get("/hello")).text == "hello"


async def test_an_idle_connection_gives_way_and_a_busy_one_does_not(url, opened, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
    assert await status_of(busy := opened(url, head("/wait"))) == 200
    silent, unfinished = opened(url), opened(url, b"GET /hel")
    for _ in range(2):
        assert await status_of(opened(url, head("/wait"))) == 200
    assert await read_some(silent) == await read_some(unfinished) == b""
    await eventually(lambda: len(held_at(url)) == 3)
    assert busy.getsockname() in [c.raddr for c in held_at(url)]


async def test_a_connection_that_the_client_closes_is_closed_at_once(url, opened):
    with connect(url, head("/hello")) as client:
        assert await status_of(client) == 200
    await eventually(lambda: not held_at(url))


async def test_a_client_that_only_stops_sending_still_gets_its_answer(url, opened):
    client = opened(url, head("/hello"))
    client.shutdown(socket.SHUT_WR)
    assert await status_of(client) == 200


async def test_an_endless_body_that_nobody_reads_leaves_no_connection_behind(url, opened):
    client = opened(url, head("/nowhere", length=10**15))
    assert await status_of(client) == 404

    def keep_sending():
        with suppress(ConnectionError):
            while True:
                client.sendall(bytes(1024 * 1024))

    await anyio.to_thread.run_sync(keep_sending)
    await eventually(lambda: not held_at(url))


async def test_on_another_server_too_a_request_ends_when_its_client_stops_reading(start, monkeypatch):
    monkeypatch.setattr(transfer, "WRITE_SECONDS", 0.1)
    app, sent = (await start(Puppet())).harness.asgi_app(), []

    async def stuck(scope, receive, send):
        async def never(event):
            sent.append(event["status"])
            await anyio.sleep_forever()

        await app(scope, receive, never)
        await Response(status_code=204)(scope, receive, send)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(stuck)) as http:
        assert ((await http.get("http://localhost/_monitor")).status_code, sent) == (204, [200])


async def test_a_body_that_never_finishes_is_refused(start, opened, monkeypatch):
    monkeypatch.setattr(transfer, "BODY_SECONDS", 0.1)
    agent = await start(Puppet())
    assert (await read_to_end(opened(agent.url, head("/", length=100) + b"{"))).startswith(b"HTTP/1.1 408")


async def test_the_rate_is_checked_before_the_body(start, opened):
    agent = await start(Puppet(), server={"rate_limit_per_minute": 1})
    await agent.send("hi")
    assert await status_of(opened(agent.url, head("/", length=100))) == 429


async def test_one_callers_open_requests_are_capped_across_agents(start, monkeypatch):
    monkeypatch.setattr(shares, "MAX_OPEN_REQUESTS", 2)
    desk, ledger = await start(Puppet()), await start(Puppet(), id="ledger")
    async with calling(desk, participant="alice") as alice, http_client(ledger.url) as http:
        task = await alice.send("ask")
        streams = [alice.subscribe(task.id) for _ in range(2)]
        for stream in streams:
            await anext(stream)
        refusal = await http.get("/tasks")
        assert refusal.status_code == 429
        assert "2 requests open" in refusal.json()["error"]["message"]
        assert (await desk.send("hi", participant="bob")).state == "COMPLETED"
        for stream in streams:
            await stream.aclose()

        async def is_let_in():
            return (await http.get("/tasks")).status_code == 200

        await eventually(is_let_in)


async def test_unfinished_bodies_use_up_only_their_senders_memory(start, opened, monkeypatch):
    monkeypatch.setattr(shares, "MAX_HELD", 250_000)
    agent = await start(ScriptedModel("read"))
    for _ in range(2):
        await anyio.to_thread.run_sync(opened, agent.url, head("/", length=200_000) + bytes(100_000))
    async with http_client(agent.url) as alice, http_client(agent.url, "bob") as bob:
        await alice.get("/tasks")
        large = {"message": message("x" * 100_000)}
        refusal = await alice.post("/message:send", json=large)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert "250000 bytes" in refusal.json()["error"]["message"]
        assert (await alice.post("/message:send", json={"message": message()})).status_code == 200
        assert (await bob.post("/message:send", json=large)).status_code == 200


async def test_past_its_memory_a_caller_is_refused_large_reads_but_told_what_it_changed(start, monkeypatch):
    monkeypatch.setattr(shares, "MAX_HELD", 150_000)
    agent = await start(Puppet())
    async with calling(agent, participant="alice") as caller, http_client(agent.url) as http:
        task = await caller.send("ask " + "x" * 100_000)
        other = await caller.send("ask " + "x" * 100_000)
        await anext(stream := caller.subscribe(task.id))
        for refusal in (
            await http.get("/tasks"),
            await http.get(f"/tasks/{task.id}"),
            await http.get(f"/tasks/{task.id}:subscribe"),
            await http.post("/", json=rpc("GetTask", id=task.id)),
            await http.post("/", json=rpc("SubscribeToTask", id=task.id)),
        ):
            assert refusal.status_code == 429
        assert (await caller.get(task.id, history_length=1)).state == "INPUT_REQUIRED"
        canceled = await caller.cancel(other.id)
        assert (canceled.state, len(canceled.task.history)) == ("CANCELED", 0)
        await stream.aclose()
