"""Several agents on one app: apart from each other, and talking only over HTTP."""

import io
import json

import anyio
import pytest
from fastapi import Depends, HTTPException, Request

from tests.support.mounting import on_fastapi, on_starlette
from tests.support.process import details_of, message, state_of, text_of
from tests.support.waiting import eventually
from tiny_harness import ConfigError, Harness, RouteOptions, from_untrusted
from tiny_harness.testing import ScriptedModel, call

TOKENS = {name: f"the-token-of-{name}" for name in ("alice", "east", "west")}


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]}"}


async def log_in(request: Request):
    names = [name for name in TOKENS if request.headers.get("Authorization") == bearer(name)["Authorization"]]
    if not names:
        raise HTTPException(401)
    request.state.user = names[0]


def relay(peer, may_ask):
    """A model that passes "start" on to its peer. As that peer, it asks a question once `may_ask` is set."""

    async def turn(request):
        last = request.messages[-1]
        if last.kind == "result":
            return from_untrusted(last.text)
        if last.text == "start":
            return call(f"ask_{peer}", request="convert")
        await may_ask[peer].wait()
        return call("ask_participant", question="Which currency?")

    return ScriptedModel(turn)


@pytest.fixture
def may_ask():
    return {"east": anyio.Event(), "west": anyio.Event()}


@pytest.fixture
def behind_login(host, may_ask, monkeypatch):
    """Makes an app of two agents that delegate to each other, and are too slow at polling to rely on it."""

    def agent(name, peer):
        monkeypatch.setenv(name.upper(), TOKENS[name])
        entry = {"id": peer, "token_env": name.upper(), "follow_interval": "1h"}
        return Harness(host.settings(name, agents=[entry]), model=relay(peer, may_ask))

    return lambda **keywords: on_fastapi(
        agent("east", "west"),
        agent("west", "east"),
        dependencies=[Depends(log_in)],
        participant=lambda request: request.state.user,
        **keywords,
    )


async def delegate(host, name):
    """Starts a task, and returns its id and its child's once there is one."""
    where = {"at": f"/agents/{name}", "headers": bearer("alice")}
    task = await host.send("start", wait=False, **where)

    async def children():
        return details_of(await host.call("GetTask", {"id": task["id"]}, **where))["sub_tasks"]

    return task["id"], (await eventually(children))[0]["task_id"]


async def push_configs(host, name, peer, child):
    where = {"at": f"/agents/{peer}", "headers": bearer(name)}
    return (await host.call("ListTaskPushNotificationConfigs", {"taskId": child}, **where)).get("configs")


async def answer_the_question(host, name, task_id):
    where = {"at": f"/agents/{name}", "headers": bearer("alice")}

    async def asks():
        return state_of(await host.call("GetTask", {"id": task_id}, **where)) == "INPUT_REQUIRED"

    await eventually(asks)
    task = await host.send("CAD", task_id=task_id, **where)
    assert state_of(task) == "COMPLETED"
    assert "CAD" in text_of(task)


async def test_push_passes_the_login_in_both_directions_and_only_with_its_own_token(
    host, behind_login, may_ask
):
    async def registered(name, peer):
        task_id, child = await delegate(host, name)
        [config] = await eventually(lambda: push_configs(host, name, peer, child))
        assert config["url"].startswith(f"{host.url}/agents/{name}/a2a/push/{task_id}")
        return task_id, config["url"].removeprefix(host.url), config["token"]

    async def push(path, token):
        return await host.http.post(path, headers={**bearer("west"), "X-A2A-Notification-Token": token})

    async with host.serving(behind_login()):
        east_task, east_path, east_token = await registered("east", "west")
        west_task, west_path, west_token = await registered("west", "east")

        wrong = await push(east_path, "wrong")
        assert wrong.status_code == 401
        assert (await push(east_path, west_token)).content == wrong.content
        assert (await push(west_path.replace("/west/", "/east/"), west_token)).content == wrong.content
        without_login = await host.http.post(east_path, headers={"X-A2A-Notification-Token": east_token})
        assert without_login.status_code == 401

        for event in may_ask.values():
            event.set()
        await eventually(lambda: {(east_path, 204), (west_path, 204)} <= set(host.answered))
        await answer_the_question(host, "east", east_task)
        await answer_the_question(host, "west", west_task)


async def test_with_the_push_route_off_an_agent_registers_no_push_and_follows(host, behind_login, may_ask):
    async with host.serving(behind_login(options=RouteOptions(push=False))):
        task_id, child = await delegate(host, "east")
        # The send, the subscription that follows it, and nothing else posts to the peer.
        await eventually(lambda: host.answered.count(("/agents/west/", 200)) >= 2)
        assert not await push_configs(host, "east", "west", child)
        may_ask["east"].set()
        await answer_the_question(host, "east", task_id)
    assert not [path for path, _ in host.answered if "/push/" in path]


async def test_agents_that_share_a_store_file_keep_their_own_tasks_models_names_and_logs(host, tmp_path):
    logs = {"east": io.StringIO(), "west": io.StringIO()}
    harnesses = [
        Harness(
            host.settings(
                name, agent={"name": name.title()}, store={"sqlite_path": tmp_path / "one.sqlite3"}
            ),
            model=ScriptedModel(call("ask_participant", question=f"{name} asks")),
            log_stream=log,
        )
        for name, log in logs.items()
    ]
    async with host.serving(on_starlette(*harnesses)):
        tasks = {name: await host.send("hi", at=f"/agents/{name}") for name in logs}
        for name, task in tasks.items():
            assert f"{name} asks" in text_of(task)
            assert details_of(task)["participants"][1] == {"id": name, "role": "assignee"}
            listed = await host.call("ListTasks", {}, at=f"/agents/{name}")
            assert [each["id"] for each in listed["tasks"]] == [task["id"]]
            card = await host.http.get(f"/agents/{name}/.well-known/agent-card.json")
            assert card.json()["name"] == name.title()

        foreign = tasks["west"]["id"]
        for method, params in [
            ("GetTask", {"id": foreign}),
            ("CancelTask", {"id": foreign}),
            ("SendMessage", message("yes", taskId=foreign)),
        ]:
            assert (await host.post(method, params, at="/agents/east")).json()["error"]["code"] == -32001
        assert await host.call("GetTask", {"id": foreign}, at="/agents/west") == tasks["west"]
    for name, log in logs.items():
        lines = [json.loads(line) for line in log.getvalue().splitlines()]
        assert {line["agent"] for line in lines} == {name}
        assert (lines[0]["msg"], lines[-1]["msg"]) == ("agent started", "agent stopped")


async def test_each_agent_has_its_own_heartbeat_which_prunes_and_counts_only_its_own(host, tmp_path):
    def agent(name, **sections):
        settings = host.settings(name, store={"sqlite_path": tmp_path / "one.sqlite3"}, **sections)
        return Harness(settings, model=ScriptedModel("done"))

    async def monitor(name):
        return (await host.http.get(f"/agents/{name}/_monitor")).json()

    async def pruned():
        return not any((await monitor("brief"))["tasks"].values())

    brief, keeper = agent("brief", heartbeat={"interval": 1}, retention={"tasks": 1}), agent("keeper")
    async with host.serving(on_starlette(brief, keeper)):
        await host.send("hi", at="/agents/keeper")
        await host.send("hi", at="/agents/brief")
        await eventually(pruned)
        assert (await monitor("keeper"))["tasks"]["COMPLETED"] == 1
        assert (await monitor("keeper"))["last_heartbeat"] is None
        for harness in (brief, keeper):
            queue = harness.settings.task_queue
            schedule = harness.client.get_schedule_handle(f"{harness.settings.agent.id}/{queue}/heartbeat")
            assert (await schedule.describe()).schedule.action.task_queue == queue


@pytest.mark.parametrize(
    ("name", "queue", "clash"),
    [
        ("desk", "other", 'agent id "desk"'),
        ("ledger", "shared", 'task queue "shared" in namespace "default"'),
    ],
)
async def test_a_second_agent_with_the_same_id_or_queue_is_refused_and_the_first_works_on(
    host, name, queue, clash
):
    first = Harness(host.settings("desk", temporal={"task_queue": "shared"}), model=ScriptedModel("first"))
    second = Harness(host.settings(name, temporal={"task_queue": queue}), model=ScriptedModel("second"))
    async with host.serving(on_starlette(first)):
        with pytest.raises(ConfigError, match=clash):
            async with second:
                pass
        assert text_of(await host.send("hi")) == "first"
