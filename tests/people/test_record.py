"""The audit record outlasts a crash and its task, shows on spans, and goes when its time is up."""

import json

import httpx
import pytest

from tests.support import desk
from tests.support.bank import bank
from tests.support.models import calls_then_reports, relay
from tests.support.operations import audit_entries
from tests.support.process import Process, state_of, until
from tests.support.stores import submit, take_reply
from tests.support.waiting import eventually
from tiny_harness import Settings
from tiny_harness.operations.schedules import delete_schedules
from tiny_harness.store.store import open_store
from tiny_harness.task import progress
from tiny_harness.testing import call

RULE = '[[tools.approval]]\ntool = "refund"\nby = ["sam"]\n[o11y]\ntrace_file = "spans.jsonl"\n'


@pytest.mark.long
def test_a_request_outlasts_a_crash_and_its_approver_is_on_the_spans(tmp_path, temporal_address):
    desk.write_agent(tmp_path, "desk", desk.REFUND_TOOL + RULE + desk.remote(temporal_address, tmp_path.name))
    (tmp_path / "paid.release").touch()
    with Process("supervise", tmp_path, state_dir=tmp_path / "state") as service:
        parked = service.agent("desk").send(desk.call("refund", path=tmp_path / "paid"))
        assert state_of(parked) == "AUTH_REQUIRED"
        service.kill()
        service.start()
        url, sam = f"{service.url}/agents/desk/approvals", {"X-Participant-Id": "sam"}
        [request] = httpx.get(url, headers=sam).json()["approvals"]
        httpx.post(f"{url}/{request['id']}", json={"approved": True}, headers=sam).raise_for_status()
        service.agent("desk").wait_for(parked["id"])
        until(lambda: "invoke_agent" in (tmp_path / "spans.jsonl").read_text())

    spans = {
        span["name"]: span for span in map(json.loads, (tmp_path / "spans.jsonl").read_text().splitlines())
    }
    for name in ("audit approved", "execute_tool refund"):
        attributes = spans[name]["attributes"]
        assert (attributes["tiny_harness.approval.by"], attributes["tiny_harness.approval.id"]) == (
            "sam",
            request["id"],
        )
        assert "gen_ai.tool.call.arguments" not in attributes
    assert (tmp_path / "paid").read_text() == "refunded\n"


async def test_each_agent_that_passes_a_users_yes_on_records_it(start):
    model = calls_then_reports(call("refund", amount=1))
    inner = await start(model, {"approve": ["refund"]}, functions=[bank()[0]], id="inner")
    front = await start(relay("inner"), agents=[{"id": "inner"}])
    await front.send("yes", task_id=(await front.send("Pay.")).id)

    for agent, by in [(front, "alice"), (inner, "desk")]:
        asked, approved = await audit_entries(agent.harness.settings)
        assert (asked.event, approved.event, approved.by, approved.via) == (
            "requested",
            "approved",
            by,
            "reply",
        )
        assert (approved.asked_by, approved.tool, approved.arguments) == ("inner", "refund", {"amount": 1})
    assert await audit_entries(front.harness.settings, user="bob") == []
    assert await audit_entries(front.harness.settings, since=approved.at.timestamp() + 60) == []


async def test_a_late_success_is_on_record_with_the_exact_call(tmp_path):
    settings = Settings(state_dir=tmp_path, agent={"id": "desk"})

    def lose(task):
        task.call(0).bound = {"customer_id": "alice"}
        progress.finish_call(task, 0, "unknown", "")

    async with open_store(settings) as store:
        task = await take_reply(store, await submit(store), "", [call("refund", amount=9)])
        await store.change(task.id, lose)
        await store.change(task.id, lambda task: progress.take_late_result(task, 0, "paid"))
    [entry] = await audit_entries(settings)
    assert (entry.event, entry.arguments) == ("settled", {"amount": 9, "customer_id": "alice"})


async def test_old_entries_are_deleted(start, monkeypatch):
    monkeypatch.setattr("tiny_harness.store.audit._BATCH", 2)
    model, tools = calls_then_reports(*(call("refund", amount=n) for n in range(5))), {"approve": ["refund"]}
    agent = await start(model, tools, functions=[bank()[0]])
    await agent.send("Pay.")
    settings = agent.harness.settings

    async def count_is(number):
        return len(await audit_entries(settings)) == number

    await eventually(lambda: count_is(5))
    await agent.stop()
    await start(model, tools, functions=[bank()[0]], retention={"audit": 0.1}, heartbeat={"interval": 1})
    await eventually(lambda: count_is(0))
    await delete_schedules(settings)
