"""DNS rebinding: a web page points its own name at this machine. Only the Host header here is foreign."""

import json

import httpx
import psutil
import pytest
from starlette.responses import Response

from tests.support.a2a import Puppet, http_client, message
from tests.support.bank import bank
from tests.support.models import calls_then_reports, relay
from tests.support.mounting import CARD, on_fastapi, on_starlette, open_host
from tests.support.peers import foreign_peer, said
from tests.support.waiting import eventually
from tiny_harness import Harness
from tiny_harness.testing import call

FOREIGN = {"Host": "other.example"}


async def test_a_foreign_host_can_neither_list_tasks_nor_approve(start):
    refund, paid = bank()
    agent = await start(
        calls_then_reports(call("refund", amount=1)), {"approve": ["refund"]}, functions=[refund]
    )
    asked = await agent.send("Refund.")
    async with http_client(agent.url) as http:
        yes = {"message": message("yes", taskId=asked.id)}
        refusal = await http.post("/message:send", json=yes, headers=FOREIGN)
        assert (refusal.status_code, paid) == (403, [])
        assert "--base-url" in refusal.json()["error"]["message"]
        for host in ("other.example:8080", "localhost.other.example", "127.0.0.1.other.example", "other"):
            assert (await http.get("/tasks", headers={"Host": host})).status_code == 403, host
        for host in ("localhost", "LocalHost.:80", "app.localhost:3000", "[::1]:8080", "192.168.1.20:8080"):
            assert (await http.get("/tasks", headers={"Host": host})).status_code == 200, host


@pytest.mark.parametrize("mount", [on_starlette, on_fastapi])
@pytest.mark.parametrize(
    ("server", "resolver", "status"),
    [({}, None, 403), ({"base_url": "https://agents.example"}, None, 200), ({}, lambda _: "alice", 200)],
)
async def test_a_public_url_or_a_resolver_lets_any_host_in(base_settings, mount, server, resolver, status):
    async with open_host(base_settings) as host:
        harness = Harness(host.settings(server=server), with_worker=False)
        async with host.serving(mount(harness, participant=resolver)):
            assert (await host.http.get(f"/agents/desk{CARD}", headers=FOREIGN)).status_code == status


@pytest.mark.parametrize(
    ("server", "name", "status"),
    [
        ("testserver", "testserver", 200),
        ("example.com", "example.com", 200),
        ("172.18.0.2", "agents", 200),
        ("172.18.0.2", "other.example", 403),
    ],
)
async def test_a_test_client_and_a_containers_name_are_let_in(start, server, name, status):
    """The app is called directly: nothing connects."""
    transport = httpx.ASGITransport((await start(Puppet())).harness.asgi_app())
    async with httpx.AsyncClient(transport=transport, base_url=f"http://{server}") as http:
        assert (await http.get(CARD, headers={"Host": name})).status_code == status


def test_the_embedded_temporal_server_answers_no_foreign_host(temporal_address):
    flag = f"--port={temporal_address.rpartition(':')[2]}"
    [server] = [child for child in psutil.Process().children() if flag in child.cmdline()]
    statuses = []
    with httpx.Client(trust_env=False) as http:
        for port in {c.laddr.port for c in server.net_connections() if c.status == "LISTEN"}:
            try:
                statuses.append(
                    http.get(f"http://127.0.0.1:{port}/api/v1/namespaces", headers=FOREIGN).status_code
                )
            except httpx.TransportError:  # The other ports speak gRPC.
                continue
    assert 403 in statuses
    assert 200 not in statuses


async def test_a_requests_headers_do_not_change_the_cards_urls(base_settings):
    async with open_host(base_settings) as host:
        harness = Harness(host.settings(), with_worker=False)
        async with host.serving(on_starlette(harness, participant=lambda _: "alice")):
            host.http.headers.update(
                FOREIGN | {"X-Forwarded-Host": "other.example", "X-Forwarded-Proto": "https"}
            )
            assert await host.card_urls() == {f"{host.url}/agents/desk", f"{host.url}/agents/desk/"}


async def test_a_requests_headers_do_not_change_the_push_callback(base_settings):
    async def wait(context, updater):
        await updater.requires_input(said(updater, "Which currency?"))

    async def take_config(request):  # The peer keeps no config, so it pushes nowhere.
        if "CreateTaskPushNotificationConfig" in request.body:
            urls.append(json.loads(request.body)["params"]["url"])
            return Response(status_code=403)
        return None

    urls = []
    async with foreign_peer(wait, push=True, intercept=take_config) as peer, open_host(base_settings) as host:
        harness = Harness(host.settings(agents=[{"id": "b", "url": peer.url}]), model=relay("b"))
        async with host.serving(on_starlette(harness, participant=lambda _: "alice")):
            forwarded = {"X-Forwarded-Host": "other.example", "X-Forwarded-Proto": "https"}
            await host.send("Go.", headers=FOREIGN | forwarded)
            assert (await eventually(lambda: urls))[0].startswith(f"{host.url}/agents/desk/a2a/push/")
