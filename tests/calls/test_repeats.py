"""What counts as a repeat of a call in doubt, and what is a call of its own."""

import anyio
import pytest
from pydantic import BaseModel

from tests.support.models import calls_then_reports
from tests.support.peers import outcomes
from tests.support.waiting import eventually, reaches
from tiny_harness import ToolUse
from tiny_harness.testing import ScriptedModel, call

ONE_ATTEMPT = {"default": {"maximum_attempts": 1}}


class Line(BaseModel):
    price: float
    count: int = 1


def silent_bank(lost_answers):
    """Its first answers are lost."""
    keys = []

    async def refund(
        use: ToolUse, amount: float, currency: str = "CAD", lines: list[Line] | None = None
    ) -> str:
        keys.append(use.idempotency_key)
        if len(keys) <= lost_answers:
            raise TimeoutError
        return "refunded"

    return refund, keys


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({"amount": 900}, {"amount": 900.0}, True),
        ({"amount": 900, "currency": "CAD"}, {"amount": 900, "lines": None}, True),
        ({"amount": 9, "lines": [{"price": 9}]}, {"amount": 9, "lines": [{"price": 9.0, "count": 1}]}, True),
        ({"amount": 9, "lines": [{"price": 9}]}, {"amount": 9, "lines": [{"price": 9, "count": 2}]}, False),
        ({"amount": 900}, {"amount": 900.5}, False),
        ({"amount": 900}, {"amount": 900, "currency": "USD"}, False),
    ],
)
async def test_a_repeat_is_known_by_its_values_and_not_by_their_spelling(start, first, second, is_same):
    refund, keys = silent_bank(lost_answers=1)
    agent = await start(ScriptedModel(call("refund", **first), call("refund", **second), "Done."), [refund])

    task = await agent.send("Refund.")

    assert (task.state, len(keys)) == (("INPUT_REQUIRED", 1) if is_same else ("COMPLETED", 2))


async def test_each_of_two_repeats_takes_the_key_of_one_unknown_call(start):
    refund, keys = silent_bank(lost_answers=2)
    one = call("refund", amount=5)
    model = ScriptedModel([one, one], [one, one], one, "Done.")
    agent = await start(model, {"idempotent": ["refund"]}, functions=[refund], retries=ONE_ATTEMPT)

    assert outcomes(await agent.send("Refund.")) == ["unknown", "unknown", "ok", "ok", "ok"]
    assert (sorted(keys[:2]), len(set(keys))) == (sorted(keys[2:4]), 3)


def slow_bank():
    keys, go_on = [], anyio.Event()

    async def refund(use: ToolUse) -> None:
        keys.append(use.idempotency_key)
        await go_on.wait()

    return refund, keys, go_on


async def test_an_idempotent_call_does_not_take_the_key_of_one_that_is_running(start):
    refund, keys, go_on = slow_bank()
    agent = await start(calls_then_reports(call("refund")), {"idempotent": ["refund"]}, functions=[refund])
    first = await agent.send("Refund.", wait=False)
    await eventually(lambda: keys)

    await agent.send("And another.", context_id=first.context_id, wait=False)
    await eventually(lambda: len(keys) == 2)
    go_on.set()

    assert keys[0] != keys[1]


async def test_any_other_call_needs_approval_while_the_same_one_is_running(start):
    refund, keys, go_on = slow_bank()
    agent = await start(calls_then_reports(call("refund")), [refund])
    first = await agent.send("Refund.", wait=False)
    await eventually(lambda: keys)

    second = await agent.send("Did it work?", context_id=first.context_id)
    assert ("still under way" in second.text, len(keys)) == (True, 1)

    go_on.set()
    await reaches(agent, first.id, "COMPLETED")
    assert outcomes(await agent.send("yes", task_id=second.id)) == ["ok"]


async def test_a_yes_does_not_cover_a_doubt_that_came_up_after_the_request(start, monkeypatch):
    monkeypatch.setattr("tiny_harness.task.messages.READING_SECONDS", 0)
    refund, keys = silent_bank(lost_answers=1)
    model = calls_then_reports(call("refund", amount=5))
    agent = await start(model, {"approve": ["refund"]}, functions=[refund])
    first = await agent.send("Refund.")
    second = await agent.send("Refund, I said.", context_id=first.context_id)
    assert outcomes(await agent.send("yes", task_id=second.id)) == ["unknown"]

    again = await agent.send("yes", task_id=first.id)

    assert ("may already have taken effect" in again.text, len(keys)) == (True, 1)
    assert again.request["request_id"] != first.request["request_id"]
    assert outcomes(await agent.send("yes", task_id=first.id)) == ["ok"]
