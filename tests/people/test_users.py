"""The user reaches every tool, through the agents that each file trusts and through no other."""

import json
from pathlib import Path

import anyio
import pytest
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError
from pydantic import BaseModel

from tests.support.a2a import Puppet, calling, http_client, message, rpc
from tests.support.models import calls_then_reports, relay
from tests.support.waiting import eventually, reaches
from tiny_harness import Command, ConfigError, Participant, Plugin, ToolUse
from tiny_harness.testing import ScriptedModel, call

ALICE = Participant("alice", roles=["customer"], claims={"tenant": "eu", "tier": 2})
MCP_SERVER = str(Path(__file__).parents[1] / "support/mcp_server.py")


def whoami(use: ToolUse) -> str:
    return f"{use.participant} for {use.user and use.user.id}"


def naming(user):
    return {"tiny-harness/user": user}


async def chain(start, tool=whoami, *, middle_trusts=("desk",), inner_trusts=("middle",), **desk):
    sections = {"server": {"trusted_agents": inner_trusts}}
    await start(calls_then_reports(call(tool.__name__)), [tool], id="inner", **sections)
    await start(
        relay("inner"), id="middle", agents=[{"id": "inner"}], server={"trusted_agents": middle_trusts}
    )
    return await start(relay("middle"), **{"agents": [{"id": "middle"}], **desk})


async def test_the_whole_user_reaches_tools_and_hooks_two_hops_down_also_after_a_restart(start):
    seen = []

    def look(use: ToolUse) -> str:
        seen.append(use.user)
        return whoami(use)

    async def inner():
        hooks = Plugin("hooks", before_tool=lambda use: seen.append(use.user))
        model = calls_then_reports(call("look"))
        rules = {"server": {"trusted_agents": ["middle"], "bind": bind}, "plugins": [hooks]}
        return await start(model, {"approve": ["look"]}, functions=[look], id="inner", **rules)

    bind = "127.0.0.1:0"
    first = await inner()
    bind = first.url.removeprefix("http://")
    await start(relay("inner"), id="middle", agents=[{"id": "inner"}], server={"trusted_agents": ["desk"]})
    desk = await start(relay("middle"), agents=[{"id": "middle"}])
    asked = await desk.send("Look.", participant=ALICE)
    await first.stop()
    await inner()

    assert (await desk.send("yes", task_id=asked.id)).text == "middle for alice"
    assert seen == [ALICE] * 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"middle_trusts": ()}, "middle for desk"),
        ({"inner_trusts": ()}, "middle for middle"),
        ({"agents": [{"id": "middle", "share_user": False}]}, "middle for desk"),
    ],
)
async def test_where_the_trust_ends_the_user_is_the_caller(start, options, expected):
    assert (await (await chain(start, **options)).send("Who?")).text == expected


async def test_an_anonymous_user_is_not_mistaken_for_the_agent_that_they_called(start):
    desk = await chain(start, server={"allow_anonymous": True})
    async with calling(desk, participant=None) as caller:
        assert (await caller.send("Who?")).text == "middle for None"


async def test_only_a_trusted_caller_names_a_user(start):
    agent = await start(calls_then_reports(call("whoami")), [whoami], server={"trusted_agents": ["gateway"]})
    async with (
        calling(agent, participant="mallory") as mallory,
        calling(agent, participant="gateway") as gateway,
    ):
        assert (await mallory.send("Who?", metadata=naming({"id": "bob"}))).text == "mallory for mallory"
        assert (await mallory.send("Who?", metadata=naming("nonsense"))).text == "mallory for mallory"
        assert (await gateway.send("Who?", metadata=naming({"id": "bob"}))).text == "gateway for bob"
        assert (await gateway.send("Who?")).text == "gateway for gateway"
        for bad in [
            "bob",
            {"id": ""},
            {"id": "bob", "roles": "boss"},
            {"id": "b", "claims": {"a": "x" * 20_000}},
        ]:
            with pytest.raises(InvalidParamsError, match="tiny-harness/user"):
                await gateway.send("Who?", metadata=naming(bad))


@pytest.mark.parametrize(("share_user", "expected"), [(None, "desk for desk"), (True, "desk for alice")])
async def test_a_peer_elsewhere_is_told_the_user_only_if_the_file_says_so(start, share_user, expected):
    server = {"trusted_agents": ["desk"]}
    peer = await start(calls_then_reports(call("whoami")), [whoami], id="ledger", server=server)
    entry = {"id": "ledger", "url": peer.url.replace("127.0.0.1", "localhost"), "share_user": share_user}
    assert (await (await start(relay("ledger"), agents=[entry])).send("Who?")).text == expected


async def test_two_users_of_one_agent_never_share_a_conversation(start):
    agent = await start(Puppet(), server={"trusted_agents": ["gateway"]})
    async with calling(agent, participant="gateway") as gateway:
        said = [
            (await gateway.send(text, context_id="same", metadata=naming({"id": user}))).text
            for user, text in [("alice", "a1"), ("bob", "b1"), ("alice", "a2"), ("bob", "b2")]
        ]
    assert said == ["a1", "b1", "a1 | a2", "b1 | b2"]


async def test_a_message_id_counts_once_for_each_user(start):
    agent = await start(Puppet(), server={"trusted_agents": ["gateway"]})
    async with calling(agent, participant="gateway") as gateway:
        users = [naming({"id": "alice"}), naming({"id": "bob"}), naming(None), {}]
        first = [await gateway.send(str(n), message_id="1", metadata=user) for n, user in enumerate(users)]
        again = [await gateway.send("again", message_id="1", metadata=user) for user in users]
    assert [task.text for task in first] == ["0", "1", "2", "3"]
    assert [task.id for task in again] == [task.id for task in first]


async def test_a_trusted_callers_reply_for_another_user_finds_no_task(start):
    agent, alice = await start(Puppet(), server={"trusted_agents": ["gateway"]}), naming({"id": "alice"})
    async with calling(agent, participant="gateway") as gateway:
        asked = await gateway.send("ask", metadata=alice)

        async def others_are_refused():
            for user in [{"id": "bob"}, {"id": "gateway"}, None]:
                with pytest.raises(TaskNotFoundError):
                    await gateway.send("USD", task_id=asked.id, message_id="2", metadata=naming(user))

        await others_are_refused()
        assert (await gateway.send("CAD", task_id=asked.id, message_id="2", metadata=alice)).text == "got CAD"
        await others_are_refused()  # Also as a repeat of her message.

    asked = await agent.send("ask")
    async with calling(agent, participant="alice") as untrusted:
        assert (await untrusted.send("CAD", task_id=asked.id, metadata=naming({"id": "b"}))).text == "got CAD"


async def test_a_command_knows_the_user(start):
    command = Command("me", "Says who you are.", lambda given: ", ".join(given.user.roles))
    assert (
        await (await start(Puppet(), commands=[command])).send("/me", participant=ALICE)
    ).text == "customer"


async def send_with(agent, headers):
    async with http_client(agent.url, None) as http:
        answer = await http.post("/", json=rpc("SendMessage", message=message()), headers=headers)
    result = answer.json().get("result")
    return result["task"]["status"]["message"]["parts"][0]["text"] if result else answer


def roles(use: ToolUse) -> str:
    return " ".join([use.user.id, *use.user.roles])


async def test_no_header_gives_roles_until_the_file_names_one(start):
    agent = await start(calls_then_reports(call("roles")), [roles])
    claimed = dict.fromkeys(["X-Participant-Roles", "X-Roles", "X-Participant-Role"], "supervisor")
    assert await send_with(agent, {"X-Participant-Id": "alice", **claimed}) == "alice"


async def test_the_headers_and_the_default_participant_are_the_files_to_choose(start):
    server = {"participant_header": "X-User", "roles_header": "X-Groups", "default_participant": "guest"}
    agent = await start(calls_then_reports(call("roles")), [roles], server=server)
    assert (
        await send_with(agent, [("X-User", "sam"), ("X-Groups", "a, b,"), ("X-Groups", "c")]) == "sam a b c"
    )
    assert await send_with(agent, {"X-Participant-Id": "sam", "X-Groups": "boss"}) == "guest"
    refused = await send_with(agent, {"X-User": "sam", "X-Groups": "a," * 201})
    assert refused.status_code == 400 and "X-Groups at most 200" in refused.text


async def test_an_agent_names_itself_in_its_siblings_own_header(start):
    server = {"participant_header": "X-User", "default_participant": "guest", "trusted_agents": ["desk"]}
    await start(calls_then_reports(call("whoami")), [whoami], id="ledger", server=server)
    assert (
        await (await start(relay("ledger"), agents=[{"id": "ledger"}])).send("Who?")
    ).text == "desk for alice"


async def test_callers_keeps_everybody_else_from_starting_a_task(start):
    server = {"callers": ["desk", "role:staff"], "allow_anonymous": True}
    ledger = await start(Puppet(), id="ledger", server=server)
    desk = await start(relay("ledger"), agents=[{"id": "ledger"}])

    assert (await desk.send("Hi.")).text == "Please help."
    assert (await ledger.send("Hi.", participant=Participant("sam", ["staff"]))).text == "Hi."
    for name in ("alice", "role:staff", "*", None):
        async with http_client(ledger.url, name) as http:
            for path in ("/message:send", "/message:stream"):
                refused = await http.post(path, json={"message": message()})
                assert refused.status_code == 403 and "callers" in refused.text


async def test_an_operator_reads_and_cancels_any_task_and_never_answers_one(start):
    agent = await start(Puppet(), server={"operators": ["role:ops"]})
    olga, asked = Participant("olga", ["ops"]), await agent.send("ask")

    assert (await agent.get(asked.id, participant=olga)).state == "INPUT_REQUIRED"
    with pytest.raises(TaskNotFoundError):
        await agent.send("CAD", task_id=asked.id, participant=olga)
    with pytest.raises(TaskNotFoundError):
        await agent.get(asked.id, participant="olga")
    assert (await agent.cancel(asked.id, participant=olga)).state == "CANCELED"


async def test_a_trusted_agents_tasks_count_against_the_rate_of_their_user(start, caplog):
    agent = await start(Puppet(), server={"trusted_agents": ["gateway"], "rate_limit_per_minute": 3})
    async with http_client(agent.url, "gateway") as http:

        async def send(user):
            body = {"message": message(metadata=naming({"id": user}))}
            return (await http.post("/message:send", json=body)).status_code

        assert [await send("alice") for _ in range(4)] == [200, 200, 200, 429]
        assert [await send(user) for user in ("bob", "carol", "dave")] == [200] * 3
    assert "throttling the participant alice" in caplog.text


async def test_at_a_peer_each_user_has_a_share_of_the_slots(start):
    begun, release = [], anyio.Event()

    def work(use: ToolUse) -> str:
        begun.append(use.user.id)
        if use.user.id == "alice":
            anyio.from_thread.run(release.wait)
        return "done"

    def think(request):
        count = 35 if request.user.id == "alice" else 1  # Hers are more than all 32 threads.
        return "done" if request.messages[-1].kind == "result" else [call("work")] * count

    model = ScriptedModel(think)
    await start(
        model, {"idempotent": ["work"]}, functions=[work], id="ledger", server={"trusted_agents": ["desk"]}
    )
    desk = await start(relay("ledger"), agents=[{"id": "ledger"}])
    slow = await desk.send("Work.", wait=False)
    try:
        await eventually(lambda: len(begun) == 16)
        with anyio.fail_after(30):
            assert (await desk.send("Work.", participant="bob")).state == "COMPLETED"
        assert begun.count("alice") == 16
    finally:
        release.set()
    await reaches(desk, slow.id, "COMPLETED")


def orders(customer_id: str, status: str = "open", tenant: str = "none", key: str = "") -> list:
    """List a customer's orders."""
    return [customer_id, status, tenant, key]


@pytest.mark.parametrize(
    "tried", [{}, {"customer_id": "bob"}, {"customer_id": 7, "CustomerId": "bob", "key": "k"}]
)
async def test_the_model_neither_sees_nor_sets_a_bound_parameter(start, tried):
    model = calls_then_reports(call("orders", status="late", **tried))
    bind = {"customer_id": "user.id", "tenant": "user.claims.tenant", "key": "idempotency_key"}
    task = await (await start(model, {"bind": bind}, functions=[orders])).send("List.", participant=ALICE)

    assert json.loads(task.text) == ["alice", "late", "eu", f"{task.id}.0"]
    [offered] = [tool.parameters for tool in model.requests[0].tools if tool.name == "orders"]
    assert ([*offered["properties"]], offered["required"]) == (["status"], [])


def invoices(customerId: str) -> str:
    return customerId


@pytest.mark.parametrize("others", [[], [orders]])
async def test_every_spelling_of_a_bound_parameter_is_bound(start, others):
    model = calls_then_reports(call("invoices", customerId="bob"))
    agent = await start(model, {"bind": {"customer_id": "user.id"}}, functions=[invoices, *others])
    assert (await agent.send("List.")).text == "alice"
    assert [tool.parameters["properties"] for tool in model.requests[0].tools if tool.name == "invoices"] == [
        {}
    ]


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"approval": [{"tool": "invoices", "editable": ["customerId"]}]}, "fills in"),
        ({"bind": {"customer_id": "user.id", "customerId": "user.claims.id"}}, "another spelling"),
    ],
)
async def test_another_spelling_does_not_undo_a_binding(start, more, problem):
    with pytest.raises(ConfigError, match=problem):
        await start(Puppet(), {"bind": {"customer_id": "user.id"}} | more, functions=[invoices])


@pytest.mark.parametrize("claims", [{}, {"tenant": None}, {"tenant": ""}])
async def test_with_nothing_to_fill_in_the_call_is_refused(start, claims):
    model = calls_then_reports(call("orders", customer_id="alice", tenant="eu"))
    agent = await start(model, {"bind": {"tenant": "user.claims.tenant"}}, functions=[orders])
    task = await agent.send("List.", participant=Participant("alice", claims=claims))
    assert task.details["tool_calls"] == [{"name": "orders", "outcome": "denied"}]
    assert "user.claims.tenant" in task.text


async def test_an_mcp_tools_parameter_is_bound_too_and_an_error_never_quotes_its_value(start):
    mcp = {"test": {"command": "python", "args": [MCP_SERVER]}}
    agent = await start(calls_then_reports(call("add", a=1, b=1000)), {"bind": {"b": "user.id"}}, mcp=mcp)
    assert (await agent.send("Add.", participant="41")).text.startswith("42")
    refused = await agent.send("Add.", participant="secret-name")
    assert "did not run" in refused.text and "secret-name" not in refused.text


async def test_a_binding_that_would_protect_nothing_is_reported(start, caplog):
    class Query(BaseModel):
        customer_id: str

    def search(query: Query) -> str:
        return query.customer_id

    with pytest.raises(ConfigError, match=r'"custmer_id", which is no parameter.*Did you mean "customer_id"'):
        await start(Puppet(), {"bind": {"custmer_id": "user.id"}}, functions=[orders])
    await start(Puppet(), {"bind": {"customer_id": "user.id"}}, functions=[orders, search])
    assert "search has customer_id inside another parameter" in caplog.text
