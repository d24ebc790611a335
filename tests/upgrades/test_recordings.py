"""What each release wrote, this version reads. `record.py` adds a release."""

import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from tests.support.operations import OLGA
from tests.support.waiting import eventually, reaches
from tests.upgrades.agents import desk_and_ledger
from tiny_harness import HarnessError
from tiny_harness.durable.workflows import FiringWorkflow, HeartbeatWorkflow, TaskWorkflow
from tiny_harness.operations.changes import retry_task
from tiny_harness.operations.find import find_tasks
from tiny_harness.operations.fleet import open_fleet
from tiny_harness.operations.show import show_task
from tiny_harness.store.search import Wanted

RECORDINGS = Path(__file__).with_name("recordings")
OLDEST, *LATER = sorted(RECORDINGS.iterdir())
each_release = pytest.mark.parametrize(
    "recording",
    [OLDEST, *(pytest.param(path, marks=pytest.mark.long) for path in LATER)],
    ids=lambda path: path.name,
)


@pytest.mark.parametrize(
    "path", sorted(RECORDINGS.glob("*/histories/*.json")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
async def test_a_recorded_history_replays(path):
    history = WorkflowHistory.from_json(path.stem, path.read_text())
    replayer = Replayer(
        workflows=[TaskWorkflow, HeartbeatWorkflow, FiringWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    assert (await replayer.replay_workflow(history)).replay_failure is None


@each_release
async def test_a_recorded_store_opens_and_its_tasks_go_on(recording, settings_for):
    tasks, refunds = json.loads((recording / "tasks.json").read_text()), []
    # Later releases note when a child last changed, and seldom poll one that has stood still for so long.
    updates = "off" if recording == OLDEST else "auto"
    async with desk_and_ledger(
        settings_for(recording), refunds, ledger_answers=True, updates=updates
    ) as desk:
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


@each_release
async def test_recorded_tasks_can_be_found_followed_and_retried(recording, settings_for):
    tasks, refunds = json.loads((recording / "tasks.json").read_text()), []

    def fail(store):
        """As if the model had been down after the refund."""
        for change in (
            "UPDATE harness_tasks SET state = 'FAILED', body = json_set(body, '$.status.state', 'FAILED')",
            "DELETE FROM harness_entries",
        ):
            last = " AND position = 3" if change.startswith("DELETE") else ""
            store.execute(f"{change} WHERE task = ?{last}", [tasks["finished"]])
        if recording != OLDEST:
            flag = "SELECT agent, task, 'failed', user_id, state, status_at FROM harness_tasks WHERE task = ?"
            store.execute(f"INSERT INTO harness_flags {flag}", [tasks["finished"]])

    async with (
        desk_and_ledger(settings_for(recording, fail), refunds, ledger_answers=False) as desk,
        open_fleet(
            [desk.harness.settings, desk.harness.settings.replace({"agent": {"id": "ledger"}})]
        ) as fleet,
    ):

        async def found(**wanted):
            return [task.id for task in (await find_tasks(fleet, Wanted(**wanted), 10)).tasks]

        assert await found(waiting="approval") == [tasks["parked"]]
        assert await found(outcome="failed", user="alice") == [tasks["finished"]]
        assert (await show_task(fleet, tasks["delegating"], tree=True)).calls[
            0
        ].sub_task.shown.agent == "ledger"

        new = await retry_task(await fleet.locate(tasks["finished"]), OLGA)
        assert (await reaches(desk, new.id, "COMPLETED")).text.endswith("refund / paid")
        assert (await show_task(fleet, new.id)).calls[0].reused == f"{tasks['finished']}.0"
        assert refunds == []


@each_release
async def test_a_recorded_request_is_in_its_users_inbox_and_can_be_decided_there(recording, settings_for):
    tasks, refunds = json.loads((recording / "tasks.json").read_text()), []
    async with desk_and_ledger(settings_for(recording), refunds, ledger_answers=True) as desk:
        [request] = await desk.approvals(participant="alice")
        assert request["id"] == (await desk.get(tasks["parked"])).request["request_id"]
        assert (request["task_id"], request["arguments"]) == (tasks["parked"], {"order": "48213"})
        assert await desk.approvals(participant="bob") == []
        with pytest.raises(HarnessError, match="allows no edits"):
            await desk.decide(request["id"], True, participant="alice", arguments={"order": "1"})

        await desk.decide(request["id"], True, participant="alice")
        assert (await reaches(desk, tasks["parked"], "COMPLETED")).text == "refund / paid"
        assert await desk.approvals(participant="alice") == []
    assert refunds == ["48213"]


@pytest.mark.long
@each_release
async def test_a_recorded_request_goes_to_staff_if_the_upgrade_brings_such_a_rule(recording, settings_for):
    tasks, refunds = json.loads((recording / "tasks.json").read_text()), []
    rules = [{"tool": "refund", "by": ["sam"]}]
    async with desk_and_ledger(settings_for(recording), refunds, ledger_answers=True, rules=rules) as desk:
        await reaches(desk, tasks["parked"], "AUTH_REQUIRED")
        assert (await desk.approvals(participant="alice"), refunds) == ([], [])
        [request] = await desk.approvals(participant="sam")
        await desk.decide(request["id"], True, participant="sam")
        await reaches(desk, tasks["parked"], "COMPLETED")
    assert refunds == ["48213"]
