"""The store and Temporal's database, lost or restored one without the other."""

import shutil
from contextlib import asynccontextmanager
from uuid import uuid4

import anyio
import pytest
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.support.waiting import eventually
from tests.support.workflows import TIMER_SECONDS, waits_on_a_timer
from tiny_harness import Settings
from tiny_harness.durable.workflows import StepReport, TaskWorkflow
from tiny_harness.testing import ScriptedModel, call, running_agent

pytestmark = pytest.mark.long


class Desk:
    """An agent with an embedded Temporal server. While `slow`, its model never answers "work"."""

    def __init__(self, folder):
        self.state, self._backups = folder / "state", folder / "backups"

    @asynccontextmanager
    async def running(self, *, slow=False, **sections):
        async def turn(request):
            last = request.messages[-1]
            if last.text == "ask":
                return call("ask_participant", question="Which?")
            if slow and last.text == "work":
                await anyio.sleep_forever()
            return f"did {last.text}"

        settings = Settings(
            state_dir=self.state,
            agent={"id": "desk"},
            server={"stop_timeout": 0.1},
            heartbeat={"interval": "30d"},
            **sections,
        )
        async with running_agent(ScriptedModel(turn), settings) as agent:
            yield agent

    def back_up(self):
        shutil.copytree(self.state, self._backups)

    def delete(self, name):
        paths = list(self.state.glob(f"{name}*"))
        assert paths
        for path in paths:
            path.unlink()

    def restore(self, name):
        self.delete(name)
        for path in self._backups.glob(f"{name}*"):
            shutil.copy(path, self.state)


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


async def reaches(agent, task, state):
    async def reached():
        return (now := await agent.get(task.id)).state == state and now

    return await eventually(reached, timeout=60)


async def begin(agent):
    """A working task and a parked one."""
    return await reaches(agent, await agent.send("work", wait=False), "WORKING"), await agent.send("ask")


async def finish(agent, working, parked):
    assert (await reaches(agent, working, "COMPLETED")).text == "did work"
    assert (await agent.send("that", task_id=parked.id)).text == "did that"


async def test_working_and_parked_tasks_outlive_temporals_database(desk):
    async with desk.running(slow=True) as agent:
        tasks = await begin(agent)
    desk.delete("temporal.db")
    async with desk.running() as agent:
        await finish(agent, *tasks)


async def test_a_parked_task_keeps_its_deadline_without_temporals_database(desk, clock):
    async with desk.running(budget={"deadline": "1h"}) as agent:
        clock.stop()
        parked = await agent.send("ask")
        assert parked.state == "INPUT_REQUIRED"
        await waits_on_a_timer(agent, parked.id)
    clock.advance(3600 - TIMER_SECONDS)
    desk.delete("temporal.db")
    async with desk.running() as agent:
        await waits_on_a_timer(agent, parked.id)
        clock.advance(2)
        assert "deadline" in (await reaches(agent, parked, "FAILED")).text


async def test_an_older_store_runs_its_tasks_though_temporal_saw_them_end(desk):
    async with desk.running(slow=True) as agent:
        tasks = await begin(agent)
    desk.back_up()
    async with desk.running() as agent:
        await finish(agent, *tasks)
    desk.restore("desk.sqlite3")
    async with desk.running() as agent:
        await finish(agent, *tasks)


async def test_an_older_temporal_runs_tasks_that_it_never_heard_of(desk):
    async with desk.running() as agent:
        await agent.send("hello")
    desk.back_up()
    async with desk.running(slow=True) as agent:
        tasks = await begin(agent)
    desk.restore("temporal.db")
    async with desk.running() as agent:
        await finish(agent, *tasks)


async def test_a_restart_revives_a_task_whose_workflow_was_terminated(desk):
    async with desk.running(slow=True) as agent:
        tasks = await begin(agent)
        for task in tasks:
            await agent.harness.client.get_workflow_handle(f"desk/desk/{task.id}").terminate()
    async with desk.running() as agent:
        await finish(agent, *tasks)


async def test_a_wake_that_overtakes_the_report_of_a_tasks_end_is_not_dropped(temporal_address):
    """The report may come from before a restore, and the wake from after it."""
    client, queue, steps = await Client.connect(temporal_address), uuid4().hex, []

    @activity.defn
    async def step(task_id: str) -> StepReport:
        steps.append(task_id)
        if len(steps) == 1:
            await client.get_workflow_handle(queue).signal("wake")
        return StepReport(ended=True, calls=[])

    parts = {"workflows": [TaskWorkflow], "activities": [step]}
    async with Worker(client, task_queue=queue, workflow_runner=UnsandboxedWorkflowRunner(), **parts):
        await client.execute_workflow(TaskWorkflow.run, "task", id=queue, task_queue=queue)
    assert steps == ["task", "task"]
