"""The protocols under the real command, at its root and through a crash, and mounted on an app."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import openai
import pytest
from anyio.to_thread import run_sync
from fastapi import Depends, HTTPException, Request
from mcp.types import ElicitResult

from tests.support.desk import REFUND_TOOL, call, remote, write_agent
from tests.support.mcp_client import YES, Person, ask, connected
from tests.support.mounting import Host, on_fastapi, on_starlette
from tests.support.process import PATIENCE, Process, state_of, until
from tests.support.shop import PROTOCOLS
from tiny_harness import Harness, Settings
from tiny_harness.testing import ScriptedModel
from tiny_harness.web.server import listen

PUBLIC = "https://agents.example"
OPEN = f'[server]\nprotocols = {PROTOCOLS}\ndefault_participant = "guest"\n'


@pytest.fixture(scope="module")
def service(tmp_path_factory, temporal_address):
    folder = tmp_path_factory.mktemp("hosting")
    write_agent(folder, "front", OPEN + '[[agents]]\nid = "middle"\n' + remote(temporal_address))
    write_agent(folder, "middle", '[[agents]]\nid = "till"\n')
    write_agent(folder, "till", OPEN + REFUND_TOOL + 'approve = ["refund"]\n', instructions="version two")
    till = folder / "till.toml"
    till.write_text(till.read_text().replace("[agent]\n", '[agent]\naccepts = ["image/*"]\n'))
    with Process("supervise", folder, state_dir=folder / "state") as service:
        yield service


@pytest.fixture
def effects(tmp_path):
    (tmp_path / "effects.release").touch()
    return tmp_path / "effects"


def refund(effects):
    return call("ask_middle", request=call("ask_till", request=call("refund", path=effects)))


def say(client, model, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return client.chat.completions.create(model=model, messages=messages).choices[0].message.content


def test_the_banner_has_the_urls(service):
    until(lambda: "Try: " in service.stdout)
    rows = [line.replace(service.url, "").split() for line in service.stdout.splitlines()]
    assert [row for row in rows if {"OpenAI", "MCP", "AG-UI"}.intersection(row)] == [
        ["OpenAI", "/v1"],
        ["MCP", "/mcp"],
        ["AG-UI", "/agents/front/ag-ui"],
        ["AG-UI", "/agents/till/ag-ui"],
    ]


def test_a_default_participant_beyond_loopback_is_a_warning(caplog):
    for base_url, resolver, count in [(None, None, 0), (PUBLIC, str, 0), (PUBLIC, None, 1)]:
        Harness(Settings(server={"default_participant": "guest", "base_url": base_url})).routes(resolver)
        assert caplog.text.count("default_participant is set beyond loopback") == count


def test_the_root_serves_chat_completions_for_the_agents_that_turn_them_on(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused") as client:
        assert [model.id for model in client.models.list()] == ["front", "till"]
        assert client.models.retrieve("till").id == "till"
        assert (say(client, "front", "hello"), say(client, "till", "hello")) == ("v1: hello", "v2: hello")
        with pytest.raises(openai.NotFoundError, match="you can call: front, till"):
            say(client, "middle", "hello")
        with pytest.raises(openai.APIStatusError, match="over the limit"):
            say(client, "front", "x" * 2**20)

        photo = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**21}}
        assert say(client, "till", [{"type": "text", "text": "look"}, photo]).startswith("v2: look")

        own = client.with_options(base_url=f"{service.url}/agents/till/v1")
        assert ([model.id for model in own.models.list()], say(own, "till", "hi")) == (["till"], "v2: hi")
    broken = httpx.post(
        f"{service.url}/v1/chat/completions", content="{", headers={"Content-Type": "text/plain"}
    )
    assert (broken.status_code, broken.json()["error"]["type"]) == (415, "invalid_request_error")


@pytest.mark.long
def test_openais_client_approves_after_a_crash_and_retries_through_one(service, effects, tmp_path):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", max_retries=30) as client:
        asked = say(client, "front", refund(effects))
        with ThreadPoolExecutor() as pool:
            stalled = pool.submit(say, client, "front", f"stall {tmp_path}/go")
            until((tmp_path / "go.began").exists)
            before = service.agent("front", participant="guest").call("ListTasks", {})["totalSize"]
            service.kill()
            (tmp_path / "go").touch()
            service.start()
            assert stalled.result(PATIENCE) == "thinking, done"

        for _ in range(2):
            assert "refund made" in say(client, "front", refund(effects), asked, "yes")
    assert effects.read_text() == "refunded\n"
    assert service.agent("front", participant="guest").call("ListTasks", {})["totalSize"] == before


async def test_the_root_has_a_tool_for_each_agent_with_forms_and_cancels(service, effects, tmp_path):
    async with connected(service.url, "carol", Person(YES)) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["ask_front", "ask_till"]
        assert (await ask(client, "hello", agent="front"))["text"] == "v1: hello"
        assert "refund made" in (await ask(client, call("refund", path=effects), agent="till"))["text"]

        async with anyio.create_task_group() as group:
            group.start_soon(ask, client, f"stall {tmp_path}/go", None, "front")
            await run_sync(until, (tmp_path / "go.began").exists)
            group.cancel_scope.cancel()
        front = service.agent("front", participant="carol")
        await run_sync(until, lambda: "CANCELED" in map(state_of, front.call("ListTasks", {})["tasks"]))


@pytest.mark.long
async def test_an_mcp_session_and_an_open_form_outlive_a_crash(service, effects):
    def crash():
        service.kill()
        service.start()

    async def approve_after_a_crash():
        await run_sync(crash)
        return YES

    async with connected(service.url, None, Person(ElicitResult(action="cancel"), YES)) as client:
        asked = await ask(client, refund(effects), agent="front")
        await run_sync(crash)
        assert "refund made" in (await ask(client, "Well?", asked, agent="front"))["text"]
    async with connected(service.url, None, Person(approve_after_a_crash), "2026-07-28") as client:
        assert "refund made" in (await ask(client, refund(effects), agent="front"))["text"]
    assert effects.read_text() == "refunded\n" * 2


def logged_in(request: Request):
    if "authorization" not in request.headers:
        raise HTTPException(401)


@pytest.mark.parametrize("framework", ["starlette", "fastapi"])
async def test_a_mounted_agent_speaks_them_behind_the_hosts_login(base_settings, framework):
    def by_key(request):
        return {"Bearer alices-key": "alice"}.get(request.headers.get("authorization"))

    with listen("127.0.0.1:0") as sock:
        async with httpx.AsyncClient(timeout=PATIENCE) as http:
            host = Host(sock, http, base_settings)
            harness = Harness(host.settings(server={"protocols": PROTOCOLS}), model=ScriptedModel("Hello."))
            if framework == "fastapi":
                app = on_fastapi(harness, participant=by_key, dependencies=[Depends(logged_in)])
                assert app.openapi()["paths"]
            else:
                app = on_starlette(harness, participant=by_key)
            async with host.serving(app):
                for path, body in REQUESTS.items():
                    url, login = f"/agents/desk{path}", {"Authorization": "Bearer alices-key"}
                    assert "Hello." in (await http.post(url, json=body, headers=login)).text
                    assert (await http.post(url, json=body)).status_code == 401


REQUESTS = {
    "/ag-ui": {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Hi"}]},
    "/mcp": {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "ask_desk", "arguments": {"request": "Hi"}},
    },
    "/v1/chat/completions": {
        "model": "desk",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
    },
}


def test_only_a_protocol_that_is_turned_on_is_imported():
    program = """
import sys
from tiny_harness import Harness, Settings
for protocols in [], ["openai"]:
    Harness(Settings(server={"protocols": protocols})).routes()
    names = ["tiny_harness.chat_service", "tiny_harness.web.protocols.openai", "mcp_types", "ag_ui", "openai"]
    print([name.rpartition(".")[2] for name in names if name in sys.modules])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == ["[]", "['chat_service', 'openai']"]
