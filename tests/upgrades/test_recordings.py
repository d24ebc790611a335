"""What each release wrote, this version reads. `record.py` adds a release."""

import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from tests.support.waiting import eventually
from tests.upgrades.agents import desk_and_ledger
from tiny_harness.durable.workflows import HeartbeatWorkflow, TaskWorkflow

each_release = pytest.mark.parametrize(
    "recording", sorted(Path(__file__).with_name("recordings").iterdir()), ids=lambda path: path.name
)


@each_release
@pytest.mark.parametrize("name", ["finished", "parked", "delegating", "heartbeat"])
async def test_a_recorded_history_replays(recording, name):
    history = WorkflowHistory.from_json(name, (recording / "histories" / f"{name}.json").read_text())
    replayer = Replayer(
        workflows=[TaskWorkflow, HeartbeatWorkflow], workflow_runner=UnsandboxedWorkflowRunner()
    )
    assert (await replayer.replay_workflow(history)).replay_failure is None


@each_release
async def test_a_recorded_store_opens_and_its_tasks_go_on(recording, settings_for):
    tasks, refunds = json.loads((recording / "tasks.json").read_text()), []
    async with desk_and_ledger(settings_for(recording), refunds, ledger_answers=True) as desk:
        finished = await desk.get(tasks["finished"])
        assert (finished.state, finished.text) == ("COMPLETED", "refund / paid")
        follow_up = await desk.send("thanks", context_id=finished.context_id)
        assert follow_up.text == "refund / paid / refund / paid / thanks"

        assert (await desk.get(tasks["parked"])).request["arguments"] == {"order": "48213"}
        assert (await desk.send("yes", task_id=tasks["parked"])).text == "refund / paid"
        assert refunds == ["48213"]

        async def delegated():
            return (task := await desk.get(tasks["delegating"])).state == "COMPLETED" and task

        assert (await eventually(delegated)).text == "delegate / 42"
