"""What releases from 0.2 on can store besides: this version opens it, and finishes the work."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from a2a.utils.errors import UnsupportedOperationError

from tests.support.operations import audit_entries, list_schedules, run_schedule, settle_call, show_task
from tests.support.waiting import reaches
from tests.upgrades.claims import PHOTO, PRICES, SAM, Outside, approve, chat, claims_and_payouts
from tiny_harness import HarnessError, wire
from tiny_harness.calls import check
from tiny_harness.store import spending
from tiny_harness.store.store import open_store

pytestmark = pytest.mark.long
TOLD = sorted(Path(__file__).with_name("recordings").glob("*/told.json"))


@pytest.fixture(params=TOLD, ids=lambda path: path.parent.name)
async def old(request, settings_for, monkeypatch):
    """The agents on a recorded store. It is still the day of the recording, as far as spending goes."""
    recording, outside = request.param.parent, Outside()
    with closing(sqlite3.connect(f"{(recording / 'store.sqlite3').as_uri()}?immutable=1", uri=True)) as store:
        [(day,)] = store.execute("SELECT DISTINCT day FROM harness_spending")
    monkeypatch.setattr(spending, "_today", lambda: day)
    monkeypatch.setattr(check, "DYING_SECONDS", 0.2)
    async with claims_and_payouts(settings_for(recording), outside) as (claims, payouts):
        yield SimpleNamespace(
            claims=claims,
            payouts=payouts,
            effects=outside.effects,
            tasks=json.loads((recording / "tasks.json").read_text()),
            told=json.loads(request.param.read_text()),
        )


def as_far_as(then, now):
    """`now` without the keys that have been added since `then`."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], now[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [*map(as_far_as, then, now)]
    return now


async def audit_of(agent):
    return await audit_entries(agent.harness.settings)


async def test_the_record_is_whole(old):
    claims, tasks = old.claims, old.tasks
    told = json.loads(json.dumps(old.told["tasks"]).replace(old.told["url"], claims.url))
    for name in told.keys() - {"checking", "sleeping"}:  # These two go on by themselves.
        assert as_far_as(told[name], wire.to_json((await claims.get(tasks[name])).task)) == told[name], name

    assert [(e.event, e.user, e.by, e.arguments, e.text) for e in await audit_of(old.payouts)] == [
        ("requested", "alice", None, {"amount": 900}, None),
        ("edited", "alice", "sam", {"amount": 600}, None),
        ("approved", "alice", "sam", {"amount": 600}, "Less."),
        ("requested", "alice", None, {"amount": 900}, None),
    ]
    retried = [(e.task_id, e.by, e.text) for e in await audit_of(claims) if e.event == "retried"]
    assert retried == [(tasks["failed"], "olga", tasks["retry"])]

    [child] = (await claims.get(tasks["edited"])).details["sub_tasks"]
    assert (await old.payouts.get(child["task_id"], participant="claims")).data == {"paid": 600}
    assert await claims.files(await claims.get(tasks["files"])) == [PRICES]

    await reaches(claims, tasks["checking"], "COMPLETED")
    await wake(claims, tasks["sleeping"])
    costs = [(await claims.get(tasks[name])).details["usage"]["cost_usd"] for name in told]
    async with open_store(claims.harness.settings) as store:
        assert 0 < await store.spending.today("alice") == pytest.approx(sum(costs))


async def wake(agent, task_id):
    with suppress(UnsupportedOperationError):  # A year after the recording, it wakes by itself.
        await agent.send("Wake up.", task_id=task_id, wait=False)
    return await reaches(agent, task_id, "COMPLETED")


async def test_what_waited_goes_on_and_nothing_is_done_twice(old):
    claims, tasks = old.claims, old.tasks

    async def answer(name):
        return (await reaches(claims, tasks[name], "COMPLETED")).text

    await approve(old.payouts, 700)
    assert json.loads(await answer("with_staff")) == {"paid": 700}

    assert (await wake(claims, tasks["sleeping"])).details["tool_calls"] == [
        {"name": "sleep", "outcome": "ok"}
    ]

    async with httpx.AsyncClient(trust_env=False) as http:
        posted = await http.post(claims.url + old.told["callback"], content="$450")
    assert (posted.json(), await answer("deferred")) == ({"status": "accepted"}, "$450")

    assert await answer("checking") == f"found {tasks['checking']}.0"

    with pytest.raises(HarnessError, match=tasks["scheduled"]):
        await run_schedule(claims.harness.settings, "leap-day")
    assert (await claims.send("This one.", task_id=tasks["scheduled"])).text == "This one."
    [schedule] = await list_schedules(claims.harness.settings)
    assert (schedule["last_task"], schedule["last_state"]) == (tasks["scheduled"], "COMPLETED")

    assert await chat(claims, "ask", old.told["question"], "That one.") == (tasks["chat"], "That one.")

    assert (await claims.send("book", task_id=tasks["retry"])).text == "booked"
    calls = (await show_task(claims.harness.settings, tasks["retry"]))["calls"]
    assert calls[-1]["reused"] == f"{tasks['failed']}.0"
    assert old.effects == [("pay", 700)]


async def test_a_conversation_keeps_its_files_and_its_unknown_calls(old):
    claims, tasks = old.claims, old.tasks

    async def go_on(name, text):
        return await claims.send(text, context_id=(await claims.get(tasks[name])).context_id)

    assert await claims.files(await go_on("files", "price")) == [PRICES]

    repeat = await go_on("unknown", "wire")
    assert "may already have taken effect" in repeat.request["text"]
    await claims.cancel(repeat.id)
    assert old.effects == [PHOTO.data]
    await settle_call(claims.harness.settings, tasks["unknown"], "0", SAM, happened=False)
    await go_on("unknown", "wire")
    assert old.effects == [PHOTO.data, "wire"]
