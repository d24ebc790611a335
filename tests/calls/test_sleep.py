"""The built-in tool `sleep`."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from tests.support.a2a import calling
from tests.support.models import calls_then_reports, last_results
from tests.support.waiting import reaches
from tests.support.workflows import TIMER_SECONDS, waits_on_a_timer
from tiny_harness import Participant
from tiny_harness.store import upkeep
from tiny_harness.testing import ScriptedModel, call

SLEEP = {"builtin": ["sleep"]}
DAYS = call("sleep", seconds=3 * 86400, reason="The parcel is due.")
NAP = call("sleep", seconds=TIMER_SECONDS)


@pytest.fixture
def sleeper(start):
    return partial(start, tools=SLEEP)


async def test_without_the_setting_there_is_no_sleep_and_no_time(start):
    model = ScriptedModel(call("sleep", seconds=1000), "Done.")
    done = await (await start(model)).send("Wait.")

    assert done.details["tool_calls"] == [{"name": "sleep", "outcome": "error"}]
    assert [message.text for message in model.requests[0].messages] == ["Wait."]
    assert "sleep" not in [tool.name for tool in model.requests[0].tools]


@pytest.mark.parametrize("form", ["seconds", "until"])
async def test_a_task_goes_on_when_its_sleep_is_over(sleeper, clock, form):
    def think(request):
        until = datetime.fromtimestamp(clock.time() + TIMER_SECONDS, UTC).isoformat()
        forms = {"seconds": {"seconds": TIMER_SECONDS, "until": ""}, "until": {"seconds": 0, "until": until}}
        return " ".join(last_results(request)) or call("sleep", **forms[form])

    agent = await sleeper(ScriptedModel(think))
    clock.stop()
    task = await agent.send("Wait.", wait=False)
    await waits_on_a_timer(agent, task.id)
    end = datetime.fromisoformat((await agent.get(task.id)).request["until"]).timestamp()
    assert clock.time() + 1 < end <= time.time() + TIMER_SECONDS
    clock.advance(end - clock.time() + 0.001)

    assert (await reaches(agent, task.id, "COMPLETED")).text.startswith("The sleep is over. It is now ")


async def test_the_model_is_told_the_time_and_what_it_read_before_stays_the_same(sleeper):
    model = ScriptedModel(call("sleep", seconds=1.1), "Done.")
    agent = await sleeper(model)
    await agent.send("Again.", context_id=(await agent.send("Wait.")).context_id)

    first, _, last = model.requests
    told = datetime.fromisoformat(re.fullmatch(r"\[It is now \w+, (.+)\.\]", first.messages[0].text)[1])
    assert abs(datetime.now(UTC) - told) < timedelta(minutes=5)
    assert (last.instructions, last.tools) == (first.instructions, first.tools)
    assert [*last.messages[:2]] == [*first.messages]
    assert last.messages[-2].text.startswith("[It is now")
    assert last.messages[-2] != first.messages[0]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"seconds": -1},
        {"seconds": 1e300},
        {"until": "2030-01-01T09:00"},
        {"until": "soon"},
        {"until": "9999-12-31T23:59:59-23:00"},
        {"seconds": 5, "until": "2030-01-01T09:00Z"},
    ],
    ids=str,
)
async def test_a_sleep_that_makes_no_sense_is_an_error_for_the_model(sleeper, arguments):
    done = await (await sleeper(calls_then_reports(call("sleep", **arguments)))).send("Wait.")
    assert done.details["tool_calls"] == [{"name": "sleep", "outcome": "error"}]


async def test_a_sleeping_task_says_why_and_until_when_and_a_message_wakes_it(sleeper):
    model = ScriptedModel(DAYS, "Awake.")
    agent = await sleeper(model)
    asleep = await agent.send("Wait.")

    until = datetime.fromisoformat(asleep.request["until"])
    assert abs(until - datetime.now(UTC) - timedelta(days=3)) < timedelta(minutes=5)
    assert (asleep.state, asleep.request["reason"]) == ("WORKING", "time")
    assert f"until {until:%Y-%m-%d %H:%M:%S} UTC (The parcel is due)" in asleep.text

    assert (await agent.send("It came.", task_id=asleep.id)).text == "Awake."
    woken, _, words = model.requests[1].messages[-3:]
    assert (woken.text.startswith("A message woke you early."), words.text) == (True, "It came.")


async def test_a_blocking_send_of_a_plain_client_sits_through_the_sleep(sleeper, monkeypatch):
    monkeypatch.setattr("tiny_harness.task.waiting._LONG_SECONDS", 0)
    async with calling(await sleeper(calls_then_reports(call("sleep", seconds=1.5)))) as caller:
        assert (await caller.send("Wait.")).state == "COMPLETED"


async def test_a_sleep_outlasts_a_restart(sleeper, clock):
    agent = await sleeper(model := calls_then_reports(NAP))
    clock.stop()
    task = await agent.send("Wait.", wait=False)
    await waits_on_a_timer(agent, task.id)
    await agent.stop()
    clock.advance(600)

    assert (await reaches(await sleeper(model), task.id, "COMPLETED")).text.startswith("The sleep is over")


async def test_a_sleep_whose_workflow_was_terminated_still_ends(sleeper, clock, monkeypatch):
    agent = await sleeper(calls_then_reports(NAP), heartbeat={"interval": 1})
    clock.stop()
    task = await agent.send("Wait.", wait=False)
    await (await waits_on_a_timer(agent, task.id)).terminate()
    monkeypatch.setattr(upkeep, "_OVERDUE_SECONDS", 0)
    clock.advance(600)

    assert (await reaches(agent, task.id, "COMPLETED")).text.startswith("The sleep is over")


async def test_a_sleeping_task_obeys_its_deadline(sleeper, clock):
    agent = await sleeper(calls_then_reports(DAYS), budget={"deadline": TIMER_SECONDS})
    clock.stop()
    task = await agent.send("Wait.", wait=False)
    await waits_on_a_timer(agent, task.id)
    assert (await agent.get(task.id)).request["reason"] == "time"
    clock.advance(2)

    assert "deadline" in (await reaches(agent, task.id, "FAILED")).text


def once(made):
    def think(request):
        results = [message.text for message in request.messages if message.kind == "result"]
        return results[0] if results else made

    return ScriptedModel(think)


@pytest.fixture
async def chain(start, sleeper, monkeypatch):
    """Two agents in front of one that sleeps. Each can run one task of a user at a time."""
    monkeypatch.setattr("tiny_harness.agent.agent.MAX_RUNNERS", 2)
    inner = await sleeper(once(DAYS), id="inner")
    await start(once(call("ask_inner", request="Go.")), id="middle", agents=[{"id": "inner"}])
    model = once(call("ask_middle", request="Go."))
    front = await start(model, agents=[{"id": "middle"}], server={"details_for": ["sam"]})
    return front, inner, model


async def test_a_sleep_two_hops_down_shows_at_the_top_and_holds_no_slot(chain):
    front, _, _ = chain
    waits = [(await front.send("Wait.", participant=who)).request for who in ("sam", "sam", "alice")]

    assert [(wait["reason"], wait.get("note")) for wait in waits] == [
        ("time", "The parcel is due."),
        ("time", "The parcel is due."),
        ("time", None),
    ]


async def test_a_message_wakes_a_sleep_two_hops_down_and_stays_at_the_top(chain):
    front, inner, model = chain
    asleep = await front.send("Wait.", participant=Participant("alice"))
    assert "parcel" not in str(asleep.task)

    assert "A message woke you early" in (await front.send("My secret.", task_id=asleep.id)).text
    assert model.requests[-1].messages[-1].text == "My secret."
    async with calling(inner, participant="middle") as caller:
        assert "secret" not in str(await caller.list())


async def test_a_cancel_ends_a_sleep_two_hops_down(chain):
    front, inner, _ = chain
    assert (await front.cancel((await front.send("Wait.")).id)).state == "CANCELED"

    async with calling(inner, participant="middle") as caller:
        await caller.reaches((await caller.list()).tasks[0].id, "CANCELED")
