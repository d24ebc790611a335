"""One caller's or one agent's slow work leaves room for the others."""

import socket
import threading

import anyio
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.support.a2a import Puppet, calling, http_client
from tests.support.hosts import hosting
from tests.support.models import relay
from tests.support.mounting import on_starlette, open_host
from tests.support.process import text_of
from tests.support.waiting import eventually, reaches
from tiny_harness import Command, Harness
from tiny_harness.agent import agent as caps
from tiny_harness.testing import ScriptedModel, call

PATIENCE = 30


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def test_the_caps_are_those_of_the_manual():
    """The next tests lower them, so that going over them is cheap."""
    assert (caps.MAX_RUNNERS, caps.MAX_TOOL_CALLS) == (400, 400)


async def test_one_users_slow_calls_take_half_of_the_slots_and_the_rest_wait_their_turn(start, monkeypatch):
    monkeypatch.setattr(caps, "MAX_TOOL_CALLS", 40)
    begun, release = [], anyio.Event()

    async def work(slow: bool) -> str:
        if slow:
            begun.append(slow)
            await release.wait()
        return "done"

    def model(request):
        last = request.messages[-1]
        slow = last.text == "slow"
        return "done" if last.kind == "result" else [call("work", slow=slow)] * (15 if slow else 1)

    agent = await start(ScriptedModel(model), [work])
    tasks = [await agent.send("slow", wait=False) for _ in range(3)]
    await eventually(lambda: len(begun) >= 20)
    with anyio.fail_after(PATIENCE):
        assert (await agent.send("quick", participant="bob")).text == "done"
    assert len(begun) == 20
    release.set()
    for task in tasks:
        await reaches(agent, task.id, "COMPLETED")
    assert len(begun) == 45


async def test_one_users_slow_tasks_take_half_of_the_runners(start, monkeypatch):
    monkeypatch.setattr(caps, "MAX_RUNNERS", 40)
    agent = await start(puppet := Puppet())
    tasks = [await agent.send("hold slow", wait=False) for _ in range(45)]
    await eventually(lambda: len(puppet.entered) >= 20)
    with anyio.fail_after(PATIENCE):
        assert (await agent.send("hi", participant="bob")).text == "hi"
    assert (len(puppet.entered), (await agent.get(tasks[-1].id)).state) == (20, "SUBMITTED")


async def test_one_users_stuck_sync_tools_take_half_of_the_threads(start, release):
    begun = []

    def work(slow: bool) -> str:
        if slow:
            begun.append(slow)
            release.wait()
        return "done"

    def model(request):
        last = request.messages[-1]
        slow = last.text == "slow"
        return "done" if last.kind == "result" else [call("work", slow=slow)] * (10 if slow else 1)

    agent = await start(ScriptedModel(model), [work])
    for _ in range(4):
        await agent.send("slow", wait=False)
    await eventually(lambda: len(begun) == 16)
    with anyio.fail_after(PATIENCE):
        assert (await agent.send("quick", participant="bob")).text == "done"
    assert len(begun) == 16


async def test_forty_stuck_commands_hold_up_no_login_and_nobody_elses_command(base_settings, release):
    begun = []

    def report(command):
        if command.arguments == "slow":
            begun.append(command)
            release.wait()
        return "reported"

    def resolve(request):
        return request.headers["X-Participant-Id"]

    async with open_host(base_settings) as host:
        commands = [Command("report", "Report.", report)]
        desk, ledger = (
            Harness(host.settings(name), model=Puppet(), commands=commands) for name in ("desk", "ledger")
        )
        async with host.serving(on_starlette(desk, ledger, participant=resolve)):
            async with calling(desk, participant="alice") as alice:
                for _ in range(40):
                    await alice.send("/report slow", wait=False)
            await eventually(lambda: len(begun) == 16)
            for agent, participant in [(desk, "bob"), (ledger, "alice")]:
                async with calling(agent, participant=participant) as caller:
                    with anyio.fail_after(PATIENCE):
                        assert (await caller.send("/report")).text == "reported"
            assert len(begun) == 16


async def test_one_callers_slow_webhooks_hold_up_no_other_push(start):
    posts, release = [], anyio.Event()

    async def take(request):
        posts.append((request.path_params["speed"], request.query_params["n"]))
        if request.path_params["speed"] == "slow":
            await release.wait()
        return Response()

    def count(speed):
        return len({n for each, n in posts if each == speed})

    agent = await start(Puppet(), server={"push_allow_hosts": ["127.0.0.1"]})
    receiver = Starlette(routes=[Route("/{speed}", take, methods=["POST"])])
    async with hosting(lambda url: receiver) as url, calling(agent) as alice, calling(agent) as bob:
        tasks = [await alice.send("ask") for _ in range(9)]
        for task in tasks:
            for number in range(10):
                await alice.add_webhook(task.id, f"{url}/slow?n={task.id}{number}")
        for task in tasks:
            await alice.cancel(task.id)
        await eventually(lambda: count("slow") == 16)
        await bob.send("hi", configuration={"task_push_notification_config": {"url": f"{url}/quick?n=0"}})
        await eventually(lambda: count("quick"))
        assert count("slow") == 16
        release.set()
        await eventually(lambda: count("slow") == 90)


async def test_webhook_names_that_resolve_slowly_hold_up_no_other_lookup(start, release, monkeypatch):
    begun, real = [], socket.getaddrinfo

    def resolve(host, *arguments, **keywords):
        if host == b"slow.test":
            begun.append(host)
            release.wait()
            raise socket.gaierror
        return real(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    async with calling(await start(Puppet())) as caller, anyio.create_task_group() as group:
        task = await caller.send("ask")
        for _ in range(40):
            group.start_soon(lambda: caller.add_webhook(task.id, "http://slow.test/", id="same"))
        await eventually(lambda: len(begun) == 40)
        with anyio.fail_after(PATIENCE):
            assert await anyio.getaddrinfo("127.0.0.1", None)
        release.set()


async def test_siblings_and_their_pushes_are_not_counted_again(base_settings, caplog):
    release = anyio.Event()

    async def slow(request):
        await release.wait()
        return "paid"

    async with open_host(base_settings) as host:
        limit = {"rate_limit_per_minute": 10}
        desk = Harness(host.settings(server=limit, agents=[{"id": "ledger"}]), model=relay("ledger"))
        ledger = Harness(host.settings("ledger", server=limit), model=ScriptedModel(slow))
        answers = []

        async def ask(user):
            answers.append(text_of(await host.send("Pay.", headers={"X-Participant-Id": user})))

        async def all_have_a_webhook():
            async with calling(ledger, participant="desk") as caller:
                tasks = (await caller.list()).tasks
            async with http_client(ledger.url, "desk") as http:
                hooks = [(await http.get(f"/tasks/{t.id}/pushNotificationConfigs")).json() for t in tasks]
            return sum(bool(each.get("configs")) for each in hooks) == 14

        async with host.serving(on_starlette(desk, ledger)), anyio.create_task_group() as group:
            for user in range(14):
                group.start_soon(ask, f"user{user}")
            await eventually(all_have_a_webhook)
            release.set()
    assert answers == ["paid"] * 14
    assert len([path for path, _ in host.answered if "/a2a/push/" in path]) > 10
    assert [path for path, status in host.answered if status == 429] == []
    assert "throttling" not in caplog.text


async def test_throttling_is_logged_once_for_each_of_a_few_callers(start, caplog):
    agent = await start(Puppet(), server={"rate_limit_per_minute": 1})
    async with http_client(agent.url) as http:
        for user in range(15):
            answers = [await http.get("/tasks", headers={"X-Participant-Id": f"u{user}"}) for _ in range(3)]
            assert [answer.status_code for answer in answers] == [200, 429, 429]
    logged = [record.msg.partition(". ")[0] for record in caplog.records if "throttling" in record.msg]
    assert logged == [f"throttling the participant u{user}: Over 1 requests a minute" for user in range(10)]
