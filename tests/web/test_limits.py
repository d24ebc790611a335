import json
import time
from types import SimpleNamespace

import pytest

from tests.support.a2a import Puppet, http_client, message, rpc, shared_agent
from tests.support.mounting import on_starlette, open_host
from tests.support.process import details_of
from tests.support.sockets import connect, head, status_of
from tiny_harness import Harness
from tiny_harness.store.store import Store
from tiny_harness.web import limits, transfer

JSON = {"Content-Type": "application/json"}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
async def agent(temporal_address):
    async with shared_agent(temporal_address, max_request_bytes=2000, cors_origins=[ORIGIN]) as agent:
        yield agent


@pytest.fixture
def broken_store(monkeypatch):
    """From the call on, whatever touches a task meets an error that names a secret."""

    def fail(*_, **__):
        raise RuntimeError("hunter2")

    return lambda: [monkeypatch.setattr(Store, name, fail) for name in ("get", "create", "change")]


@pytest.mark.parametrize("path", ["/", "/message:send"])
async def test_a_large_body_is_refused_whether_or_not_it_is_chunked(agent, broken_store, path):
    body = json.dumps(rpc("SendMessage", message=message("x" * 2000))).encode()

    async def chunks():
        for start in range(0, len(body), 500):
            yield body[start : start + 500]

    broken_store()
    async with http_client(agent.url) as http:
        for content in (body, chunks()):
            response = await http.post(path, content=content, headers=JSON)
            assert response.status_code == 413
            assert "2000 bytes" in response.json()["error"]["message"]


async def test_a_client_that_is_still_sending_is_told_the_limit(agent):
    async with http_client(agent.url) as http:
        assert (await http.post("/message:send", content=b" " * 5_000_000, headers=JSON)).status_code == 413


async def test_a_body_of_exactly_the_limit_is_taken_even_with_a_byte_order_mark(agent):
    body = json.dumps({"message": message()}).encode("utf-8-sig").ljust(2000)
    async with http_client(agent.url) as http:
        assert (await http.post("/message:send", content=body, headers=JSON)).status_code == 200


async def test_the_rate_is_limited_per_participant_else_per_address(start, broken_store, monkeypatch):
    agent = await start(Puppet(), server={"rate_limit_per_minute": 3, "rate_limit_exempt": ["robot"]})

    async def statuses(participant, count):
        async with http_client(agent.url, participant) as http:
            return [(await http.get("/tasks")).status_code for _ in range(count)]

    assert await statuses("alice", 4) == await statuses("bob", 4) == [200, 200, 200, 429]
    assert await statuses("robot", 5) == [200] * 5
    assert await statuses(None, 3) == [200, 200, 429]  # The fixture fetched the card.
    broken_store()
    async with http_client(agent.url) as http:
        response = await http.post("/", json=rpc("SendMessage", message=message()))
    assert (response.status_code, response.json()["error"]["status"]) == (429, "RESOURCE_EXHAUSTED")
    later = time.monotonic() + int(response.headers["retry-after"])
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: later))
    assert await statuses("alice", 1) == [200]


async def test_nesting_is_taken_up_to_the_limit_and_brackets_in_text_do_not_count(agent):
    def body(depth):
        metadata = json.loads('{"a":' * (depth - 2) + "1" + "}" * (depth - 2))
        return {"message": message('\\"' + "[{" * 40, metadata=metadata)}

    async with http_client(agent.url) as http:
        task = (await http.post("/message:send", json=body(32))).json()["task"]
        assert task["history"][0]["metadata"] == body(32)["message"]["metadata"]
        assert (await http.get("/tasks")).json()["tasks"][0]["id"] == task["id"]
        refusal = await http.post("/message:send", json=body(33))
    assert refusal.status_code == 400
    assert "32 levels" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(("path", "code"), [("/", -32005), ("/message:send", 415)])
async def test_a_body_that_a_foreign_page_could_post_without_a_preflight_is_refused(agent, path, code):
    body = json.dumps(rpc("SendMessage", message=message()))
    async with http_client(agent.url) as http:
        response = await http.post(path, content=body, headers={"Content-Type": "text/plain"})
    assert (response.status_code, response.json()["error"]["code"]) == (415, code)


async def test_only_listed_origins_pass_cors_and_they_can_read_a_refusal(agent):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-participant-id"}
    async with http_client(agent.url) as http:
        for origin, allowed in [(ORIGIN, ORIGIN), ("https://other.example", None)]:
            for response in (
                await http.options("/", headers={"Origin": origin, **asks}),
                await http.post("/", json="x" * 2000, headers={"Origin": origin}),
            ):
                assert response.headers.get("access-control-allow-origin") == allowed


async def test_an_internal_error_is_logged_and_reveals_nothing(agent, broken_store, caplog):
    broken_store()
    async with http_client(agent.url) as http:
        responses = [
            await http.post("/", json=rpc("GetTask", id="a")),
            await http.post("/", json=rpc("SendStreamingMessage", message=message())),
            await http.post("/", json=rpc("tasks/get", id="a"), headers={"A2A-Version": "0.3"}),
            await http.get("/tasks/a"),
        ]
    assert [response.json()["error"]["code"] for response in responses] == [-32603, -32603, -32603, 500]
    assert not any("hunter2" in response.text for response in responses)
    assert "hunter2" in caplog.text


async def test_a_resolver_may_read_the_body_within_its_limits(base_settings, monkeypatch):
    async def resolve(request):
        return (await request.json())["params"]["message"]["metadata"]["signed_by"]

    async def chunks():
        yield b" " * 3000

    async with open_host(base_settings) as host:
        harness = Harness(host.settings(server={"max_request_bytes": 2000}), model=Puppet())
        async with host.serving(on_starlette(harness, participant=resolve)):
            signed = rpc("SendMessage", message=message(metadata={"signed_by": "zoe"}))
            task = (await host.http.post("/agents/desk/", json=signed)).json()["result"]["task"]
            assert details_of(task)["participants"][0]["id"] == "zoe"
            assert (await host.http.post("/agents/desk/", content=chunks())).status_code == 413
            monkeypatch.setattr(transfer, "BODY_SECONDS", 0.1)
            with connect(host.url, head("/agents/desk/", length=100)) as unfinished:
                assert await status_of(unfinished) == 408
