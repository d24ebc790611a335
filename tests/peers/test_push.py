"""Every webhook here points at the test's own receiver, and names resolve through a table."""

import socket
from itertools import pairwise
from time import monotonic
from types import SimpleNamespace

import anyio
import pytest
from a2a import types as a2a
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.support.a2a import CURRENT, DIALECTS, Puppet, calling, shared_agent
from tests.support.waiting import eventually
from tiny_harness.push import addresses, posting
from tiny_harness.push.addresses import Forbidden, checked_addresses
from tiny_harness.web.server import listen, serve_http

LOGIN = {"scheme": "Bearer", "credentials": "s3cret"}


@pytest.fixture(scope="module")
async def agent(temporal_address):
    async with shared_agent(temporal_address, push_allow_hosts=["Allowed.test"]) as agent:
        yield agent


@pytest.fixture(autouse=True)
def names(monkeypatch):
    table, real = {"allowed.test": ["127.0.0.1"]}, socket.getaddrinfo

    def resolve(host, port, family=0, type=0, proto=0, flags=0):
        name = host.decode() if isinstance(host, bytes) else host
        numeric = flags | socket.AI_NUMERICHOST
        return [
            e
            for address in table.get(name, [name])
            for e in real(address, port, family, type, proto, numeric)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return table


@pytest.fixture
async def receiver():
    """Records each POST, and answers with its `statuses` and then 200."""
    sock = listen("127.0.0.1:0")
    port = sock.getsockname()[1]
    receiver = SimpleNamespace(port=port, url=f"http://allowed.test:{port}/hook", posts=[], statuses=[])

    async def take(request):
        post = SimpleNamespace(path=request.url.path, headers=request.headers, at=monotonic())
        post.body = await request.json()
        post.state = post.body.get("statusUpdate", post.body)["status"]["state"].removeprefix("TASK_STATE_")
        receiver.posts.append(post)
        status = receiver.statuses.pop(0) if receiver.statuses else 200
        return Response(status_code=status, headers={"Location": f"http://127.0.0.1:{port}/moved"})

    receiver.states = lambda: [post.state for post in receiver.posts]
    async with anyio.create_task_group() as group:
        await group.start(serve_http, Starlette(routes=[Route("/{path}", take, methods=["POST"])]), sock)
        yield receiver
        group.cancel_scope.cancel()


def pushing_to(url, **fields):
    return {"task_push_notification_config": {"url": url, **fields}}


@pytest.mark.parametrize("dialect", CURRENT)
async def test_status_events_are_pushed_in_order_with_credentials_and_without_tokens(
    agent, receiver, dialect
):
    async with calling(agent, dialect) as caller:
        agent.puppet.say(caller.name, "one ", "two", None)
        configuration = pushing_to(receiver.url, token="t0k", authentication=LOGIN)
        task = await caller.send(f"hold {caller.name}", configuration=configuration)
    await eventually(lambda: "COMPLETED" in receiver.states())
    assert receiver.states() == ["WORKING", "COMPLETED"]
    for post in receiver.posts:
        assert (post.body.keys(), post.body["statusUpdate"]["taskId"]) == ({"statusUpdate"}, task.id)
        assert post.headers["authorization"] == "Bearer s3cret"
        assert post.headers["x-a2a-notification-token"] == "t0k"
        assert post.headers["content-type"] == "application/a2a+json"
    assert receiver.posts[-1].body["statusUpdate"]["status"]["message"]["parts"] == [{"text": "one two"}]


@pytest.mark.parametrize("dialect", DIALECTS[2:])
async def test_a_0_3_client_is_pushed_a_task_in_its_own_format(agent, receiver, dialect):
    async with calling(agent, dialect) as caller:
        task = await caller.send("hi", configuration=pushing_to(receiver.url, authentication=LOGIN))
    await eventually(lambda: "completed" in receiver.states())
    last = receiver.posts[-1]
    assert (last.body["kind"], last.body["id"], last.headers["authorization"]) == (
        "task",
        task.id,
        "Bearer s3cret",
    )


async def test_a_webhook_gets_the_events_between_its_creation_and_its_deletion(agent, receiver):
    async with calling(agent) as caller:
        task = await caller.send("ask")
        await caller.add_webhook(task.id, receiver.url)
        await caller.add_webhook(task.id, f"{receiver.url}-deleted", id="deleted")
        deletion = a2a.DeleteTaskPushNotificationConfigRequest(task_id=task.id, id="deleted")
        await caller.client.delete_task_push_notification_config(deletion)
        await caller.send("CAD", task_id=task.id)
    await eventually(lambda: "COMPLETED" in receiver.states())
    assert "INPUT_REQUIRED" not in receiver.states()
    assert {post.path for post in receiver.posts} == {"/hook"}


async def test_delivery_backs_off_and_goes_on_after_a_restart_without_holding_the_task_up(start, receiver):
    server = {"push_allow_hosts": ["allowed.test"]}
    agent = await start(Puppet(), server=server)
    receiver.statuses = [503] * 100
    async with calling(agent) as caller:
        task = await caller.send("hi", configuration=pushing_to(receiver.url, authentication=LOGIN))
    assert task.state == "COMPLETED"
    await eventually(lambda: len(receiver.posts) >= 2)
    await agent.stop()
    failed, receiver.statuses = len(receiver.posts), []

    await start(Puppet(), server=server)
    await eventually(lambda: "COMPLETED" in receiver.states())
    assert receiver.states() == ["WORKING"] * (failed + 1) + ["COMPLETED"]
    assert {post.headers["authorization"] for post in receiver.posts} == {"Bearer s3cret"}
    waits = [later.at - earlier.at for earlier, later in pairwise(receiver.posts)]
    assert waits[0] >= 1 and waits[1] >= 2


async def test_a_redirect_is_not_followed_and_a_hopeless_event_gives_way(
    agent, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(posting, "MAX_ATTEMPTS", 2)
    receiver.statuses = [307, 307]
    async with calling(agent) as caller:
        await caller.send("hi", configuration=pushing_to(receiver.url))
    await eventually(lambda: "COMPLETED" in receiver.states())
    assert receiver.states() == ["WORKING", "WORKING", "COMPLETED"]
    assert {post.path for post in receiver.posts} == {"/hook"}
    assert "given up after 2 attempts: HTTP 307" in caplog.text


async def test_a_loopback_webhook_is_refused_however_it_is_spelled(agent, receiver, names):
    names["inside.test"] = ["127.0.0.1"]
    async with calling(agent) as caller:
        task = await caller.send("hi")
        for host in ("127.0.0.1", "inside.test", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"):
            url = f"http://{host}:{receiver.port}/hook"
            with pytest.raises(errors.InvalidParamsError, match="push_allow_hosts"):
                await caller.add_webhook(task.id, url)
            with pytest.raises(errors.InvalidParamsError, match="push_allow_hosts"):
                await caller.send("hi", configuration=pushing_to(url))
        assert (await caller.list()).total_size == 1
    assert receiver.posts == []


async def test_a_webhook_that_could_never_be_posted_to_is_refused(agent, receiver):
    async with calling(agent) as caller:
        task = await caller.send("hi")
        for url, fields in [
            ("hook", {}),
            (receiver.url.replace("http", "ftp"), {}),
            (receiver.url.replace("//", "//user:pw@"), {}),
            ("http://allowed.test:99999/", {}),
            (receiver.url, {"token": "a\r\nX-More: b"}),
            (receiver.url, {"token": "padded "}),
            (receiver.url, {"authentication": {"credentials": "no scheme"}}),
        ]:
            with pytest.raises(errors.InvalidParamsError):
                await caller.add_webhook(task.id, url, **fields)


async def test_a_name_is_checked_again_at_each_delivery(agent, receiver, names, monkeypatch, caplog):
    names["shifty.test"] = ["127.0.0.1"]
    async with calling(agent) as caller:
        with monkeypatch.context() as patch:
            patch.setattr(addresses, "_is_public", lambda address: True)
            task = await caller.send(
                "ask", configuration=pushing_to(f"http://shifty.test:{receiver.port}/hook")
            )
            await eventually(lambda: "INPUT_REQUIRED" in receiver.states())
        assert receiver.posts[0].headers["host"] == f"shifty.test:{receiver.port}"
        await caller.cancel(task.id)
    await eventually(lambda: "a push was not sent" in caplog.text)
    assert receiver.states()[-1] == "INPUT_REQUIRED"


async def test_a_retry_goes_to_the_next_address_of_a_name(agent, receiver, names, monkeypatch):
    names["two.test"] = ["127.0.0.2", "127.0.0.1"]
    monkeypatch.setattr(addresses, "_is_public", lambda address: True)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", receiver.port))
        async with calling(agent) as caller:
            task = await caller.send("ask")
            await caller.add_webhook(task.id, f"http://two.test:{receiver.port}/hook")
            await caller.cancel(task.id)
        await eventually(lambda: receiver.states() == ["CANCELED"])


@pytest.mark.parametrize(
    "address",
    """10.1.2.3 172.16.0.9 192.168.0.9 100.64.0.9 169.254.7.7 0.0.0.0 224.0.0.9 ::1 fe80::9 fd12::9 fec0::9
    ::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203::9""".split(),  # noqa: SIM905
)
async def test_one_private_address_among_a_names_answers_forbids_it(names, address):
    """This only classifies: nothing connects."""
    names["name.test"] = ["11.0.0.9"]
    assert await checked_addresses("https://name.test/", ()) == ["11.0.0.9"]
    names["name.test"].append(address)
    with pytest.raises(Forbidden, match="loopback, private or link-local"):
        await checked_addresses("https://name.test/", ())


async def test_of_this_service_only_the_push_route_may_be_named(agent):
    assert await checked_addresses(f"{agent.url}/a2a/push/ab-12.0", ()) == ["127.0.0.1"]
    for path in ("/message:send", "/a2a/push/../../message:send", "/a2a/push/ab-12.0/../../../"):
        with pytest.raises(Forbidden):
            await checked_addresses(agent.url + path, ())
