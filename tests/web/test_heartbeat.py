from datetime import timedelta
from functools import partial
from uuid import uuid4

import pytest
from temporalio.service import RPCError, RPCStatusCode

from tests.support.a2a import Puppet, calling, http_client
from tests.support.schedules import once_made
from tests.support.waiting import eventually
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.durable.temporal import Temporal


@pytest.fixture
def beating(start):
    """Starts an agent whose heartbeat comes each second."""
    return partial(start, Puppet(), heartbeat={"interval": 1})


async def monitor(agent):
    async with http_client(agent.url, None) as http:
        return (await http.get("/_monitor")).json()


async def last_beat(agent):
    return (await monitor(agent))["last_heartbeat"]


async def test_the_heartbeat_wakes_tasks_whose_workflow_was_never_told(beating, monkeypatch):
    agent = await beating()
    await eventually(lambda: last_beat(agent))  # By now the sweep at start-up is over.
    monkeypatch.setattr(Dispatcher, "dispatch", lambda *_, **__: None)
    async with calling(agent) as caller:
        task = await caller.send("ask", wait=False)
        await caller.reaches(task.id, "INPUT_REQUIRED")
        await caller.send("CAD", task_id=task.id, wait=False)
        assert "CAD" in (await caller.reaches(task.id, "COMPLETED")).text


async def test_the_heartbeat_prunes_and_counts_only_its_own_agents_finished_tasks(start, beating, tmp_path):
    shared = {"store": {"sqlite_path": tmp_path / "both.db"}, "retention": {"tasks": 1}}
    ledger, desk = await start(Puppet(), id="ledger", **shared), await beating(**shared)
    kept, parked, old = await ledger.send("hi"), await desk.send("ask"), await desk.send("hi")

    async def pruned():
        report = await monitor(desk)
        return report["tasks"]["COMPLETED"] == 0 and report["last_heartbeat"] and report

    report = await eventually(pruned)
    assert report.keys() == {"agent", "tasks", "last_heartbeat"}
    assert {state: count for state, count in report["tasks"].items() if count} == {"INPUT_REQUIRED": 1}
    async with http_client(desk.url) as http:
        assert (await http.get(f"/tasks/{old.id}")).status_code == 404
    assert (await desk.get(parked.id), await ledger.get(kept.id)) == (parked, kept)
    assert ((await monitor(ledger))["tasks"]["COMPLETED"], await last_beat(ledger)) == (1, None)


async def test_frequent_beats_leave_temporal_one_run_a_day_which_does_the_same_upkeep(start, beating):
    async def schedule_of(agent):
        settings = agent.harness.settings
        return await once_made(agent.harness.client, f"{settings.agent.id}/{settings.task_queue}/heartbeat")

    often, rarely = await beating(), await start(Puppet(), id="rarely")
    described = await (await schedule_of(often)).describe()
    assert [interval.every for interval in described.schedule.spec.intervals] == [timedelta(days=1)]

    await (await schedule_of(rarely)).trigger()
    await eventually(lambda: last_beat(rarely))


async def test_the_last_heartbeat_stands_still_while_temporal_is_unreachable(beating, monkeypatch):
    agent, asked = await beating(), []

    async def unreachable(_):
        asked.append(await last_beat(agent))
        raise RPCError("down", RPCStatusCode.UNAVAILABLE, b"")

    await eventually(lambda: last_beat(agent))
    monkeypatch.setattr(Temporal, "namespace_id", unreachable)
    await eventually(lambda: len(asked) > 1)
    assert await last_beat(agent) == asked[0]
    monkeypatch.undo()

    async def beats_again():
        return await last_beat(agent) > asked[0]

    await eventually(beats_again)


async def test_each_agent_has_one_schedule_which_a_restart_updates(start):
    tag = uuid4().hex
    first, other = await start(Puppet(), id=f"a{tag}"), await start(Puppet(), id=f"b{tag}")

    async def scheduled(**days):
        listed = [s async for s in await other.harness.client.list_schedules() if tag in s.id and s.schedule]
        found = sorted((s.id[0], s.schedule.spec.intervals[0].every) for s in listed)
        return found == [(name, timedelta(days=count)) for name, count in days.items()]

    await eventually(lambda: scheduled(a=30, b=30))
    await first.stop()
    await start(Puppet(), id=f"a{tag}", heartbeat={"interval": "40d"})
    await eventually(lambda: scheduled(a=40, b=30))
