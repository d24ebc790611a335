"""AG-UI's events, as they go over the wire."""

from itertools import groupby
from uuid import uuid4

import anyio
import pytest

from tests.support.ag_ui import Thread
from tests.support.bank import bank
from tests.support.shop import call, someone, two_hops
from tiny_harness import testing


@pytest.fixture
def thread(shop):
    return Thread(shop.url, someone())


async def test_a_run_has_text_and_tool_calls_in_their_order(thread):
    await thread.say('narrate tip {"amount": 2}')

    text = ["TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"]
    tool = ["TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "TOOL_CALL_RESULT"]
    kinds = [kind for kind, _ in groupby(event["type"] for event in thread.events)]
    assert kinds == ["RUN_STARTED", *text, *tool, *text, "RUN_FINISHED"]
    (begun,), (arguments,), _, (result,) = map(thread.of_type, tool)
    assert (begun["toolCallName"], arguments["delta"], result["content"]) == (
        "tip",
        '{"amount": 2}',
        "paid 2",
    )
    assert (thread.texts[0].strip(), thread.events[-1]["outcome"]) == ("One moment.", {"type": "success"})


async def test_a_thread_is_its_participants_conversation(shop, thread):
    await thread.say(call("look_up", order=5))
    other = Thread(shop.url, someone())
    other.id, other.messages = thread.id, [*thread.messages]

    assert "order 5 has the code" in await thread.say("recall")
    assert await other.say("recall") == "I recall: []"
    assert "as the caller reports it" in shop.requests[-1].messages[-1].text


async def test_a_repeated_run_is_the_same_task(shop, thread):
    await thread.say(call("ask_participant", question="Which colour?"))
    assert thread.interrupt["reason"] == "input_required"
    assert await thread.run() == "Which colour?"
    assert await thread.say("blue") == "ask_participant said (ok): blue"
    answered = [*thread.messages]
    await thread.say(call("tip", amount=1))
    await thread.run()

    assert await thread.run(messages=answered) == "ask_participant said (ok): blue"
    assert shop.paid(thread.who) == [1]
    await shop.until(thread.who, "COMPLETED", "COMPLETED")


async def test_an_interrupt_through_two_hops_is_resumed_once_and_only_by_its_participant(shop, thread):
    await thread.say(two_hops(call("refund", amount=40)))
    interrupt, (delegation,) = thread.interrupt, thread.of_type("TOOL_CALL_START")
    assert (interrupt["toolCallId"], interrupt["metadata"]["arguments"]) == (
        delegation["toolCallId"],
        {"amount": 40},
    )
    yes = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
    assert (await Thread(shop.url, "mallory").post(resume=yes)).status_code == 404

    for unclear in (None, {}, {"approved": "true"}, {"approved": True, "editedArgs": {"amount": 1}}, 1):
        await thread.resume(interrupt, unclear)
        assert (thread.interrupt["id"], shop.paid(thread.who)) == (interrupt["id"], [])
    for payload in ({"approved": True}, {"approved": True}, True, False):
        assert "paid 40" in await thread.resume(interrupt, payload)
    assert "was already approved" in thread.texts[0]
    assert shop.paid(thread.who) == [40]


@pytest.mark.parametrize(
    "answer", [{"status": "cancelled", "payload": True}, {"payload": {"approved": False}}]
)
async def test_a_cancelled_interrupt_is_a_no(shop, thread, answer):
    await thread.say(call("refund", amount=5))
    assert "(denied)" in await thread.resume(thread.interrupt, **answer)
    assert shop.paid(thread.who) == []


async def test_a_yes_in_words_counts_only_after_the_request(shop, thread):
    await thread.say(call("refund", amount=6))
    thread.messages.pop()
    assert "That did not answer this request" in await thread.say("yes")
    assert shop.paid(thread.who) == []
    assert "paid 6" in await thread.say("yes")


async def test_a_long_wait_a_cancel_and_a_failure_each_end_the_run(shop, thread):
    assert "waits for an approver" in await thread.say(call("write_off", amount=900))
    assert thread.events[-1]["outcome"] == {"type": "success"}
    await shop.desk.cancel(thread.events[0]["metadata"]["task"], participant=thread.who)
    await thread.run()
    assert thread.events[-1]["outcome"] == {"type": "cancelled"}

    await thread.say("fail")
    assert (thread.events[-1]["type"], thread.events[-1]["code"]) == ("RUN_ERROR", "TASK_FAILED")


async def test_a_client_that_hangs_up_leaves_its_task_running(shop, thread):
    key = uuid4().hex
    async with anyio.create_task_group() as group:
        group.start_soon(thread.say, f"stall {key}")
        await shop.until(thread.who, "WORKING")
        group.cancel_scope.cancel()
    shop.release(key)
    await shop.until(thread.who, "COMPLETED")
    assert await thread.run() == "thinking, done"


async def test_calls_and_usage_are_only_for_those_with_details(start):
    refund, _ = bank()
    model = testing.ScriptedModel(lambda r: "Done." if r.messages[1:] else testing.call("refund", amount=1))
    agent = await start(model, [refund], server={"protocols": ["ag-ui"], "details_for": ["sam"]})
    for who, shown in ("sam", True), ("alice", False):
        thread = Thread(agent.url, who)
        assert await thread.say("hello") == "Done."
        assert ("refund" in str(thread.events), "usage" in thread.events[-1]) == (shown, shown)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "no message from the user"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        ({"threadId": ""}, "threadId is empty"),
        ({"threadId": "x" * 999}, "printable"),
        ({"resume": [{"interruptId": "a", "status": "resolved"}] * 2}, "one interrupt"),
    ],
)
async def test_bad_input_is_refused_before_the_stream(thread, fields, words):
    response = await thread.post(**fields)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)
