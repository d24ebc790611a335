"""Data with many values, numbers with many digits, and answers that would be too long."""

import json

import pytest
from a2a.utils.errors import InvalidParamsError

from tests.support.a2a import CURRENT, DIALECTS, calling, http_client, message, rpc, shared_agent
from tests.support.bank import bank
from tests.support.models import calls_then_reports, relay
from tiny_harness import ToolCall, wire
from tiny_harness.testing import ScriptedModel, call

JSON = {"Content-Type": "application/json"}
LARGE = 2**53 + 1
QUIET = {"history_length": 0}


@pytest.fixture(scope="module")
async def agent(temporal_address):
    async with shared_agent(temporal_address) as agent:
        yield agent


@pytest.mark.parametrize("place", ["parts", "metadata"])
async def test_too_many_values_are_refused(agent, place):
    data = {"data": [0] * 300_000}
    sent = message(**{place: [data] if place == "parts" else data})
    async with http_client(agent.url, "counter") as http:
        refusal = await http.post("/message:send", json={"message": sent})
        over_rpc = await http.post("/", json=rpc("SendMessage", message=sent))
        assert (await http.get("/tasks")).json()["tasks"] == []
    assert (refusal.status_code, over_rpc.json()["error"]["code"]) == (400, -32600)
    assert "50000 values" in refusal.json()["error"]["message"]


async def test_a_table_of_2000_rows_reaches_the_model_and_stays_in_the_history(start):
    table = [{f"c{column}": row * column for column in range(20)} for row in range(2000)]
    agent = await start(model := ScriptedModel("read"))
    async with http_client(agent.url) as http:
        response = await http.post("/message:send", json={"message": message(parts=[{"data": table}])})
    assert json.loads(model.requests[0].messages[-1].text) == table
    assert [said["parts"] for said in response.json()["task"]["history"]] == [
        [{"data": table}],
        [{"text": "read"}],
    ]


async def test_commas_in_text_are_not_values(start):
    agent = await start(ScriptedModel("read"))
    assert (await agent.send('"0",' * 60_000)).text == "read"


async def test_required_fields_are_still_checked(agent):
    async with calling(agent) as caller:
        for parts, fields in [((), {}), (("hi",), {"message_id": ""})]:
            with pytest.raises(InvalidParamsError, match="Validation failed"):
                await caller.send(*parts, **fields)


@pytest.mark.parametrize(
    ("number", "read"),
    [
        (LARGE, f'"{LARGE}"'),
        (-(10**30) - 1, f'"{-(10**30) - 1}"'),
        (f"{LARGE}.0", f'"{LARGE}.0"'),
        (2**53, str(2**53)),
        ("6.0221407600000005e+23", "6.0221407600000005e+23"),
        ("0.30000000000000004", "0.30000000000000004"),
    ],
)
async def test_a_number_that_a_double_would_round_reaches_the_model_with_all_its_digits(agent, number, read):
    data = {"data": {"n": "NUMBER"}}
    old = {"messageId": f"rpc {number}", "role": "user", "parts": [{"kind": "data", **data}]}
    old_rest = {"messageId": f"rest {number}", "role": "ROLE_USER", "content": [{"data": data}]}
    for version, path, body in [
        ("1.0", "/message:send", {"message": message(parts=[data])}),
        ("1.0", "/", {**rpc("SendMessage", message=message(parts=[data])), "id": LARGE}),
        ("0.3", "/", {**rpc("message/send", message=old), "id": LARGE}),
        ("0.3", "/v1/message:send", {"message": old_rest, "configuration": {"blocking": True}}),
    ]:
        async with http_client(agent.url, version=version) as http:
            content = json.dumps(body).replace('"NUMBER"', str(number))
            answer = await http.post(path, content=content, headers=JSON)
        assert json.dumps(f'{{"n": {read}}}') in answer.text
        assert answer.json().get("id", LARGE) == LARGE


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_an_approval_shows_a_large_number_exactly_and_takes_only_that_back(start, dialect):
    refund, paid = bank()
    await start(
        calls_then_reports(call("refund", amount=LARGE)),
        {"approve": ["refund"]},
        functions=[refund],
        id="pay",
    )
    desk = await start(relay("pay"), agents=[{"id": "pay"}])
    async with calling(desk, dialect) as caller:
        asked = await caller.send("Refund.")
        assert asked.request["arguments"] == {"amount": str(LARGE)}
        assert str(LARGE) in asked.text
        yes = {**asked.request, "approved": True}
        rounded = wire.data_part({**yes, "arguments": {"amount": float(LARGE)}})
        assert (await caller.send(rounded, task_id=asked.id)).state == "INPUT_REQUIRED"
        assert (await caller.send(wire.data_part(yes), task_id=asked.id)).state == "COMPLETED"
    assert [amount for amount, _ in paid] == [LARGE]


async def test_an_approval_that_is_sent_back_whole_counts_at_the_agent_that_asked(start):
    refund, paid = bank()
    model = calls_then_reports(call("refund", amount=LARGE))
    agent = await start(model, {"approve": ["refund"]}, functions=[refund])
    asked = await agent.send("Refund.")
    await agent.send({**asked.request, "approved": True}, task_id=asked.id)
    assert [amount for amount, _ in paid] == [LARGE]


@pytest.mark.parametrize("dialect", CURRENT)
async def test_a_page_of_large_tasks_ends_early_and_the_pages_miss_none(start, dialect):
    async with calling(await start(ScriptedModel("read")), dialect) as caller:
        sent = [(await caller.send("x" * 900_000, configuration=QUIET)).id for _ in range(6)]
        first = await caller.list(page_size=100)
        second = await caller.list(page_size=100, page_token=first.next_page_token)
        bare = await caller.list(history_length=0)
    assert (len(first.tasks), first.total_size, second.next_page_token) == (4, 6, "")
    assert [task.id for task in [*first.tasks, *second.tasks]] == sent[::-1]
    assert {len(task.history[0].parts[0].text) for task in first.tasks} == {900_000}
    assert len(bare.tasks) == 6


async def test_a_task_shows_the_newest_messages_that_fit(start):
    refund, _ = bank()
    agent = await start(
        calls_then_reports(call("refund", amount=1)), {"approve": ["refund"]}, functions=[refund]
    )
    async with calling(agent) as caller:
        asked = await caller.send("Refund.")
        for digit in "123456":
            await caller.send(digit * 900_000, task_id=asked.id, configuration=QUIET)
        for task in ((await caller.get(asked.id)).task, (await caller.list()).tasks[0]):
            assert [said.parts[0].text[0] for said in task.history[1::2]] == list("3456")


def nested(levels):
    return '{"data":' * levels + "{}" + "}" * levels


@pytest.mark.parametrize(
    ("arguments", "state"),
    [(nested(29), "INPUT_REQUIRED"), (nested(30), "COMPLETED"), ('{"data": {"n": 1e400}}', "COMPLETED")],
    ids=["at the limit", "too deep", "infinite"],
)
async def test_arguments_that_a2a_cannot_carry_are_the_models_error(start, arguments, state):
    def store(data: dict) -> None:
        pytest.fail("It was never approved.")

    model = calls_then_reports(ToolCall("store", arguments))
    await start(model, {"approve": ["store"]}, functions=[store], id="b")
    agent = await start(relay("b"), agents=[{"id": "b"}])

    task = await agent.send("Go.")

    assert (task.state, "The tool did not run" in task.text) == (state, state == "COMPLETED")
    async with http_client(agent.url) as http:
        assert len((await http.get("/tasks")).json()["tasks"]) == 1
