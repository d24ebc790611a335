"""`details_for` keeps an agent's inner workings from those whom it does not list."""

import pytest

from tests.support.a2a import DIALECTS, calling, rest_of
from tests.support.models import calls_then_reports
from tests.support.receiver import receiving
from tests.support.waiting import eventually
from tiny_harness import ModelError, Participant, Reply, Usage, wire
from tiny_harness.testing import ScriptedModel, call

PRIVATE = {"details_for": ["role:staff"], "push_allow_hosts": ["127.0.0.1"]}
INNER_WORDS = ["fraud", "suspicious", "blacklist", "Check them", "usage", "timeline"]


def blacklist() -> str:
    return "clean"


@pytest.fixture
async def desk(start):
    fraud = calls_then_reports(
        "Looks suspicious.", call("blacklist"), call("ask_participant", question="Your postcode?")
    )
    await start(fraud, [blacklist], id="fraud", server={"details_for": [], "trusted_agents": ["desk"]})
    plan = call("update_plan", steps=[{"name": "Check them", "state": "pending"}])

    def model(request):
        if request.messages[-1].kind == "result":
            return Reply("All is well.", usage=Usage(10, 5))
        return ["One moment.", plan, call("ask_fraud", request="Is this one suspicious?")]

    return await start(
        ScriptedModel(model), agents=[{"id": "fraud"}], server=PRIVATE | {"operators": ["olga"]}
    )


@pytest.mark.parametrize("dialect", DIALECTS[:3])
async def test_a_customer_finds_no_internals_in_tasks_streams_or_pushes(desk, dialect):
    async with calling(desk, dialect) as customer, receiving() as receiver:
        seen = await rest_of(customer.stream("Pay my claim."))
        asked = await customer.get(seen[0].task.id)
        await customer.add_webhook(asked.id, receiver.url, id="hook")
        assert (asked.text, asked.request["asked_by"]) == ("Your postcode?", "desk")
        reply = wire.data_part({**asked.request, "text": "N1"})
        seen += await rest_of(customer.stream(reply, task_id=asked.id, context_id=asked.context_id))
        done = await customer.get(asked.id)
        seen += [asked.task, done.task, *([await customer.list()] if "1.0" in dialect else [])]
        await eventually(lambda: any(b"All is well." in post.body for post in receiver.posts))

    everything = str(seen) + str([post.body for post in receiver.posts])
    assert [word for word in INNER_WORDS if word in everything] == []
    assert "One moment." in everything and sorted(done.details) == ["goal", "participants"]
    whole = str((await desk.get(done.id, participant="olga")).task)
    assert [word for word in INNER_WORDS if word not in whole] == []


async def test_those_who_are_listed_see_all(desk):
    asked = await desk.send("Pay my claim.", participant=Participant("sam", ["staff"]))
    assert asked.text == "fraud asks: Your postcode?"
    assert asked.details["sub_tasks"][0]["agent"]["id"] == "fraud"


async def test_a_customer_is_not_told_why_a_task_failed(start):
    agent = await start(ScriptedModel(ModelError("gpt-x at 10.0.0.7 has no quota")), server=PRIVATE)
    failed = await agent.send("Hi.")
    assert (failed.text, "quota" in str(failed.task)) == ("The task failed.", False)
    assert "no quota" in (await agent.send("Hi.", participant=Participant("sam", ["staff"]))).text


async def test_a_customer_still_sees_all_that_they_approve(start):
    await start(calls_then_reports(call("blacklist")), {"approve": ["*"]}, functions=[blacklist], id="fraud")
    desk = await start(
        calls_then_reports(call("ask_fraud", request="Go.")), agents=[{"id": "fraud"}], server=PRIVATE
    )
    asked = await desk.send("Go.")
    assert (asked.request["tool"], "fraud" in str(asked.task)) == ("blacklist", False)
    assert (await desk.send({**asked.request, "approved": True}, task_id=asked.id)).text == "clean"
