"""Two deployments have stores of their own and, by mistake, the same agent id, namespace and queue."""

from uuid import uuid4

from anyio.to_thread import run_sync

from tests.support.desk import remote, write_agent
from tests.support.process import Process
from tests.support.waiting import reaches
from tiny_harness.testing import ScriptedModel, call


async def test_the_other_one_names_the_cure_and_leaves_the_workflow_running(
    start, temporal_address, tmp_path
):
    queue, model = uuid4().hex, ScriptedModel(call("ask_participant", question="Well?"))
    settings = {"temporal": {"task_queue": queue}, "budget": {"deadline": 5}}
    agent = await start(model, **settings)
    task = await agent.send("Only the timer in its workflow ends this task.")
    await agent.stop()

    file = write_agent(tmp_path, "desk", '[heartbeat]\ninterval = "30d"\n' + remote(temporal_address, queue))
    with Process("supervise", file, state_dir=tmp_path / "other", wait=False) as other:
        await run_sync(other.wait_for_log, "give each its own [temporal] task_queue")
        agent = await start(model, **settings)

        assert "deadline" in (await reaches(agent, task.id, "FAILED")).text
