"""Only a whole yes, to the request that was shown, runs a call."""

import anyio
import pytest
from a2a.utils.errors import UnsupportedOperationError

from tests.support.a2a import calling
from tests.support.bank import bank
from tests.support.models import Held, calls_then_reports
from tests.support.waiting import reaches
from tiny_harness import Plugin, wire
from tiny_harness.task import messages
from tiny_harness.testing import ScriptedModel, call

APPROVE = {"approve": ["refund"]}


def reply_to(task, **fields):
    return {"request_id": task.request["request_id"], **fields}


async def test_only_a_yes_to_the_request_that_is_showing_runs_the_call(start):
    refund, paid = bank()
    model = calls_then_reports(call("refund", amount=1), call("refund", amount=2))
    agent = await start(model, APPROVE, functions=[refund])

    first = await agent.send("Refund both.")
    amount = first.request["arguments"]["amount"]
    assert first.text == f'Approve the call refund {{"amount": {amount}}}? Reply yes or no.'
    yes = reply_to(first, approved=True)
    assert (await agent.send("yes, but less", task_id=first.id)).request == first.request
    second = await agent.send(yes, task_id=first.id)
    assert (await agent.send(yes, task_id=first.id)).request == second.request != first.request
    done = await agent.send(reply_to(second, text="No, wrong order."), task_id=first.id)

    assert [sum for sum, _ in paid] == [amount]
    assert sorted(made["outcome"] for made in done.details["tool_calls"]) == ["denied", "ok"]
    assert "wrong order" in done.text


async def test_a_yes_does_not_carry_over_to_another_tool_of_the_same_name(start):
    refund, paid = bank()
    model = calls_then_reports(call("refund", amount=1))
    agent = await start(model, APPROVE, plugins=[Plugin("sandbox", tools=[refund])])
    asked = await agent.send("Refund.")
    await agent.stop()
    agent = await start(model, APPROVE, plugins=[Plugin("live", tools=[refund])])

    assert (await agent.send("yes", task_id=asked.id)).state == "INPUT_REQUIRED"
    assert paid == []


async def test_a_parked_task_resumes_after_its_tool_was_removed(start):
    refund, paid = bank()
    model = calls_then_reports(call("refund", amount=1))
    agent = await start(model, APPROVE, functions=[refund])
    asked = await agent.send("Refund.")
    await agent.stop()

    done = await (await start(model)).send("yes", task_id=asked.id)

    assert (done.state, done.text, paid) == ("COMPLETED", "There is no tool named refund.", [])


@pytest.mark.parametrize("in_one_step", [True, False])
async def test_a_doubled_yes_pays_once_and_the_next_request_is_shown_again(start, monkeypatch, in_one_step):
    refund, paid = bank()
    calls = [call("refund", amount=1), call("refund", amount=2)]
    agent = await start(
        ScriptedModel(*([calls] if in_one_step else calls), "Done."), APPROVE, functions=[refund]
    )
    first = await agent.send("Refund both.")

    with monkeypatch.context() as slow:  # So that a busy machine cannot make the second yes a considered one.
        slow.setattr(messages, "READING_SECONDS", 600)
        second = await agent.send("yes", task_id=first.id)
        await anyio.sleep(0.5)
        again = await agent.send("yes", task_id=first.id)
    assert (again.state, again.request, len(paid)) == ("INPUT_REQUIRED", second.request, 1)
    assert "did not count" in again.text

    await anyio.sleep(1.5)
    assert (await agent.send("yes", task_id=first.id)).text == "Done."
    assert sorted(amount for amount, _ in paid) == [1, 2]


async def test_a_yes_to_less_than_the_call_pays_nothing(start):
    refund, paid = bank()
    agent = await start(calls_then_reports(call("refund", amount=900)), APPROVE, functions=[refund])
    async with calling(agent) as caller:
        asked = await caller.send("Refund.")
        yes = wire.data_part(reply_to(asked, approved=True))
        for parts in [
            [wire.data_part(reply_to(asked, approved=True, arguments={"amount": 600}))],
            [wire.data_part({"approved": True, "arguments": {"amount": 600}})],
            [yes, "only 600"],
            [yes, wire.data_part({"amount": 600})],
            [yes, wire.data_part(reply_to(asked, approved=False))],
            ["yes", "only 600"],
        ]:
            again = await caller.send(*parts, task_id=asked.id)
            assert (again.request, paid) == (asked.request, []), parts
            assert "with nothing added" in again.text

        echoed = wire.data_part({**asked.request, "approved": True})
        assert (await caller.send(echoed, task_id=asked.id)).text == "refunded"


@pytest.mark.parametrize("approved", [True, False])
async def test_a_late_reply_is_told_so_and_a_contrary_one_is_refused(start, approved):
    (refund, paid), held = bank(), Held()
    agent = await start(ScriptedModel(call("refund", amount=1), held), APPROVE, functions=[refund])
    asked = await agent.send("Refund.")
    same, contrary = reply_to(asked, approved=approved), reply_to(asked, approved=not approved)
    already = "already approved" if approved else "already denied"
    await agent.send(same, task_id=asked.id, wait=False)
    await held.entered.wait()

    assert already in (await agent.send(same, task_id=asked.id, wait=False)).text
    with pytest.raises(UnsupportedOperationError, match=already):
        await agent.send(contrary, task_id=asked.id)
    held.released.set()
    await reaches(agent, asked.id, "COMPLETED")
    with pytest.raises(UnsupportedOperationError, match=already):
        await agent.send(contrary, task_id=asked.id)
    assert len(paid) == approved
