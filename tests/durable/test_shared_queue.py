"""Two deployments have stores of their own and, by mistake, the same agent id, namespace and queue."""

from uuid import uuid4

import pytest
from anyio.to_thread import run_sync

from tests.support.desk import remote, write_agent
from tests.support.process import Process
from tests.support.waiting import reaches
from tests.support.workflows import TIMER_SECONDS, waits_on_a_timer
from tiny_harness.testing import ScriptedModel, call

pytestmark = pytest.mark.long


async def test_the_other_one_names_the_cure_and_leaves_the_workflow_running(
    start, clock, temporal_address, tmp_path
):
    queue, model = uuid4().hex, ScriptedModel(call("ask_participant", question="Well?"))
    settings = {"temporal": {"task_queue": queue}, "budget": {"deadline": TIMER_SECONDS}}
    agent = await start(model, **settings)
    clock.stop()
    task = await agent.send("Only the timer in its workflow ends this task.")
    await waits_on_a_timer(agent, task.id)
    await agent.stop()
    clock.advance(2)

    file = write_agent(tmp_path, "desk", '[heartbeat]\ninterval = "30d"\n' + remote(temporal_address, queue))
    with Process("supervise", file, state_dir=tmp_path / "other", wait=False) as other:
        await run_sync(other.wait_for_log, "give each its own [temporal] task_queue")
        agent = await start(model, **settings)

        assert "deadline" in (await reaches(agent, task.id, "FAILED")).text
