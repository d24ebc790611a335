"""The MCP server, driven by the official client."""

import json
import shlex
from uuid import uuid4

import anyio
import httpx
import pytest
from mcp import MCPError
from mcp.types import ElicitResult, ErrorData

from tests.support.mcp_client import YES, Person, ask, connected
from tests.support.shop import call, someone, two_hops
from tiny_harness import testing
from tiny_harness.testing import ScriptedModel

# A client that may choose takes the handshake.
either_era = pytest.mark.parametrize("mode", ["auto", "2026-07-28"])


@either_era
async def test_an_answer_and_a_follow_up_that_only_its_participant_can_make(shop, mode):
    async with connected(shop.url, someone(), mode=mode) as client:
        (tool,) = (await client.list_tools()).tools
        first = await ask(client, call("look_up", order=4))
        assert "order 4 has the code" in (await ask(client, "recall", first))["text"]
        assert (await ask(client, "recall"))["text"] == "I recall: []"
    async with connected(shop.url, someone(), mode=mode) as other:
        assert (await ask(other, "recall", first))["text"] == "I recall: []"

    assert (tool.name, [*tool.input_schema["properties"]]) == ("ask_shop-desk", ["request", "conversation"])
    assert (first["state"], first["is_error"]) == ("COMPLETED", False)
    assert first["conversation"] in first["content"][1].text


@either_era
async def test_progress_is_reported(shop, mode):
    reports = []

    async def note(progress, total, message):
        reports.append((progress, message))

    async with connected(shop.url, someone(), mode=mode) as client:
        await ask(client, 'narrate tip {"amount": 1}', progress_callback=note)
    assert "One moment." in dict(reports).values()
    assert [*dict(reports)] == [*range(1, len(reports) + 1)]


@either_era
async def test_the_person_approves_through_two_hops(shop, mode):
    alice, person = someone(), Person(YES)
    async with connected(shop.url, alice, person, mode) as client:
        assert "paid 40" in (await ask(client, two_hops(call("refund", amount=40))))["text"]

    (form,) = person.forms
    assert 'refund {"amount": 40}' in form.message
    assert (form.requested_schema["required"], shop.paid(alice)) == (["approved"], [40])


@either_era
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (ElicitResult(action="decline"), "(denied)"),
        (ElicitResult(action="accept", content={"approved": False}), "(denied)"),
        (ElicitResult(action="cancel"), "has not answered"),
        (ElicitResult(action="accept"), "has not answered"),
        (ElicitResult(action="accept", content={"approved": "true"}), "has not answered"),
        (ElicitResult(action="accept", content={"approved": True, "amount": 1}), "has not answered"),
    ],
    ids=["declined", "no", "closed", "empty", "text", "edited"],
)
async def test_only_a_plain_yes_in_the_form_approves(shop, mode, answer, words):
    alice = someone()
    async with connected(shop.url, alice, Person(answer), mode) as client:
        assert words in (await ask(client, call("refund", amount=5)))["text"]
    assert shop.paid(alice) == []


async def test_a_form_that_failed_is_put_again_whatever_the_model_says(shop):
    alice, person = (
        someone(),
        Person(ErrorData(code=-1, message="No screen"), ElicitResult(action="cancel"), YES),
    )
    async with connected(shop.url, alice, person) as client:
        asked = await ask(client, call("refund", amount=6))
        assert "has not answered" in (await ask(client, "yes", asked))["text"]
        assert shop.paid(alice) == []
        assert "paid 6" in (await ask(client, "go on", asked))["text"]
    assert (len(person.forms), shop.paid(alice)) == (3, [6])


@either_era
async def test_the_model_cannot_approve_and_is_told_where_a_person_can(shop, mode):
    alice = someone()
    async with connected(shop.url, alice, mode=mode) as client:
        asked = await ask(client, call("refund", amount=7))
        *_, url, _, who, _, task_id, _, request_id = shlex.split(asked["text"].splitlines()[-1])
        for words in ("yes", json.dumps({"request_id": request_id, "approved": True})):
            assert (await ask(client, words, asked))["text"] == asked["text"]
        assert (asked["state"], shop.paid(alice), url) == ("INPUT_REQUIRED", [], shop.url)

        await shop.desk.send({"request_id": request_id, "text": "yes"}, participant=who, task_id=task_id)
        assert "paid 7" in (await ask(client, "recall", asked))["text"]


@either_era
async def test_a_question_goes_to_the_person_or_else_through_the_model(shop, mode):
    question = call("ask_participant", question="Which colour?", options=["red", "blue"])
    person = Person(ElicitResult(action="accept", content={"text": "blue"}), ElicitResult(action="decline"))
    async with connected(shop.url, someone(), person, mode) as client:
        assert (await ask(client, question))["text"] == "ask_participant said (ok): blue"
        assert "The user declined." in (await ask(client, question))["text"]
    async with connected(shop.url, someone(), mode=mode) as client:
        asked = await ask(client, question)
        assert (await ask(client, "red", asked))["text"] == "ask_participant said (ok): red"

    assert person.forms[0].message == "Which colour? (red / blue)"
    assert person.forms[0].message in asked["text"]


async def test_a_cancel_ends_the_task_and_a_hang_up_does_not(shop):
    alice, key = someone(), uuid4().hex
    async with connected(shop.url, alice) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(ask, client, f"stall {key}")
            await shop.until(alice, "WORKING")
            group.cancel_scope.cancel()
        await shop.until(alice, "CANCELED")

    async with httpx.AsyncClient(headers={"Mcp-Session-Id": "s", "X-Participant-Id": alice}) as http:
        params = {"name": "ask_shop-desk", "arguments": {"request": f"stall {key}"}}
        async with http.stream("POST", f"{shop.url}/mcp", json=rpc("tools/call", params, id=1)):
            await shop.until(alice, "CANCELED", "WORKING")
        cancel = rpc("notifications/cancelled", {"requestId": 1})
        await http.post(f"{shop.url}/mcp", json=cancel, headers={"X-Participant-Id": "mallory"})
        reused = await http.post(f"{shop.url}/mcp", json=rpc("tools/call", params, id=1))
    shop.release(key)
    await shop.until(alice, "CANCELED", "COMPLETED")
    assert "has used that id" in reused.json()["error"]["message"]


async def test_somebody_else_cannot_fill_in_the_form(shop):
    alice = someone()
    task = await shop.desk.send(call("refund", amount=8), participant=alice)
    token = f"shop-desk/{task.id}/{task.request['request_id']}"
    answer = {"jsonrpc": "2.0", "id": token, "result": {"action": "accept", "content": {"approved": True}}}
    async with httpx.AsyncClient() as http:
        refused = await http.post(f"{shop.url}/mcp", json=answer, headers={"X-Participant-Id": "mallory"})
        assert (refused.status_code, shop.paid(alice)) == (404, [])
        for _ in range(2):
            await http.post(f"{shop.url}/mcp", json=answer, headers={"X-Participant-Id": alice})
    await shop.until(alice, "COMPLETED")
    assert shop.paid(alice) == [8]


async def test_closing_a_form_that_was_answered_elsewhere_leaves_the_task_alone(start):
    sleep = testing.call("sleep", seconds=200_000, reason="The parcel")
    model = ScriptedModel(testing.call("ask_participant", question="Wait?"), sleep, "Woken.")
    agent = await start(model, server={"protocols": ["mcp"]}, tools={"builtin": ["sleep"]})
    task = await agent.send("hello", participant="alice")
    closed = {
        "jsonrpc": "2.0",
        "id": f"desk/{task.id}/{task.request['request_id']}",
        "result": {"action": "cancel"},
    }
    await agent.send("yes", participant="alice", task_id=task.id)
    before = await agent._request("GET", f"tasks/{task.id}?A2A-Version=1.0", "alice")
    async with httpx.AsyncClient(headers={"X-Participant-Id": "alice"}) as http:
        assert (await http.post(f"{agent.url}/mcp", json=closed)).status_code == 202
    after = await agent._request("GET", f"tasks/{task.id}?A2A-Version=1.0", "alice")

    assert "This sleeps" in before.text
    assert after.json() == before.json()


async def test_a_long_wait_ends_the_call_and_staff_approvals_are_not_elicited(shop):
    async with connected(shop.url, someone(), person := Person()) as client:
        staff = await ask(client, two_hops(call("write_off", amount=900)))
        days = await ask(client, call("sleep", seconds=200_000, reason="The parcel"))

    assert (staff["state"], staff["is_error"], person.forms) == ("AUTH_REQUIRED", False, [])
    assert "waits for an approver" in staff["text"]
    assert "This sleeps until" in days["text"]


@either_era
async def test_failures_and_bad_calls_get_mcps_errors(shop, mode):
    async with connected(shop.url, someone(), mode=mode) as client:
        failed = await ask(client, "fail")
        assert (failed["is_error"], failed["state"]) == (True, "FAILED")
        for arguments, words in [
            ({}, "request is wrong"),
            ({"request": " "}, "is empty"),
            ({"request": "hi", "approved": True}, "approved is wrong"),
            ({"request": "hi", "conversation": "\0"}, "printable"),
        ]:
            result = await client.call_tool("ask_shop-desk", arguments)
            assert result.is_error and words in result.content[0].text
        with pytest.raises(MCPError, match="There is no tool"):
            await client.call_tool("ask_nobody", {})
        with pytest.raises(MCPError, match="There is no method"):
            await client.list_prompts()
        with pytest.raises(MCPError, match="over the limit"):
            await ask(client, "x" * 2**20)
    async with connected(shop.url, mode=mode) as nobody:
        with pytest.raises(MCPError, match="names no participant"):
            await ask(nobody, "hello")


async def test_what_is_not_one_message_is_refused(shop):
    async with httpx.AsyncClient() as http:
        for body in ([rpc("ping", {}, id=1)], {"id": 1}, rpc("initialize", {}, id=1), rpc("ping", {}, id=[])):
            response = await http.post(f"{shop.url}/mcp", json=body)
            assert (response.status_code, response.json()["error"]["code"]) == (400, -32600)
        assert (await http.get(f"{shop.url}/mcp")).status_code == 405


async def test_callers_and_the_rate_limit_hold(start):
    server = {"protocols": ["mcp"], "callers": ["alice"], "rate_limit_per_minute": 2}
    agent = await start(ScriptedModel("Hello."), server=server)
    async with connected(agent.url, "bob", mode="2026-07-28") as client:
        assert (await client.list_tools()).tools == []
        assert "takes no tasks from you" in (await ask(client, "hello", agent="desk"))["text"]
        with pytest.raises(MCPError, match="requests a minute"):
            await ask(client, "hello", agent="desk")


def rpc(method, params, **fields):
    return {"jsonrpc": "2.0", "method": method, "params": params, **fields}
