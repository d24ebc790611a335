"""A crash after a write to the store, and before Temporal hears of it.

Temporal is frozen first, so no call can reach it. Then it dies with the process, its sockets unread.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.faults.deployments import query
from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import Process, details_of, text_of, until
from tests.support.stores import submit
from tests.support.waiting import eventually
from tiny_harness.store.store import open_store
from tiny_harness.testing import ScriptedModel

pytestmark = pytest.mark.long
# With no timer to rescue a task, only the start-up can.
NO_HEARTBEAT = '[heartbeat]\ninterval = "30d"\n'
LEDGER = '[[agents]]\nid = "ledger"\nupdates = "off"\nfollow_interval = "1h"\n'


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    write_agent(folder, "desk", f'{NO_HEARTBEAT}{LEDGER}{REFUND_TOOL}approve = ["refund"]\n')
    write_agent(folder, "ledger", NO_HEARTBEAT)
    (folder / "effects.release").touch()

    def pending_wake():
        return query(folder / "state", "desk", "SELECT task FROM harness_tasks WHERE pending_wake > 0")

    with ThreadPoolExecutor() as callers, Process("supervise", folder, state_dir=folder / "state") as service:
        desk = service.agent("desk")
        approved = desk.send(call("refund", path=folder / "effects"))["id"]
        parent = desk.send(call("ask_ledger", request=call("ask_participant", question="Which?")))
        until(lambda: not pending_wake())
        [temporal] = [child for child in service.descendants() if "start-dev" in child.cmdline()]
        temporal.suspend()
        callers.submit(desk.send, f"stall {folder}/answer", messageId="first")
        callers.submit(desk.send, "yes", taskId=approved)
        callers.submit(desk.call, "CancelTask", {"id": parent["id"]})
        until(lambda: len(pending_wake()) == 3)
        desk.wait_for(approved)  # A runner does not wait for Temporal.
        service.close()
        (folder / "answer").touch()
        [new] = {task for (task,) in pending_wake()} - {approved, parent["id"]}
        service.start()
        yield SimpleNamespace(
            folder=folder,
            service=service,
            new=new,
            approved=approved,
            parent=parent,
            pending_wake=pending_wake,
        )


def test_a_first_message_runs_and_sending_it_again_finds_the_same_task(crash):
    desk = crash.service.agent("desk")
    assert text_of(desk.wait_for(crash.new)) == "thinking, done"
    assert desk.send("hello", messageId="first")["id"] == crash.new


def test_temporal_is_told_of_each_change_in_the_end(crash):
    assert until(lambda: not crash.pending_wake())


def test_a_reply_takes_effect_once(crash):
    task = crash.service.agent("desk").wait_for(crash.approved)
    assert details_of(task)["tool_calls"] == [{"name": "refund", "outcome": "ok"}]
    assert (crash.folder / "effects").read_text() == "refunded\n"


def test_a_cancel_reaches_the_delegated_task(crash):
    [child] = details_of(crash.parent)["sub_tasks"]
    assert child["state"] == "INPUT_REQUIRED"
    crash.service.agent("ledger", participant="desk").wait_for(child["task_id"], "CANCELED")


async def test_the_heartbeat_runs_a_task_that_another_process_stored_before_it_died(start):
    agent = await start(ScriptedModel("found"), heartbeat={"interval": "1s"})
    async with open_store(agent.harness.settings) as store:
        await eventually(store.upkeep.last_beat)  # The search at start-up is over.
        task = await submit(store)

    async def answered():
        return (await agent.get(task.id)).text == "found"

    await eventually(answered)
