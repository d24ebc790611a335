"""Release 0.1 was stopped in the middle of a call. Its recorded parked task is edited to that moment."""

import hashlib
import json
from pathlib import Path

from tests.support.waiting import eventually
from tests.upgrades.agents import desk_and_ledger

RECORDING = Path(__file__).with_name("recordings") / "0.1.0"
TASK = json.loads((RECORDING / "tasks.json").read_text())["parked"]
IN_FLIGHT = hashlib.sha256(b'refund {"order": "48213"}').hexdigest()
"""The mark that 0.1 stored before it made the call."""


def approved(in_flight):
    def edit(store):
        [(body,)] = store.execute("SELECT body FROM harness_tasks WHERE task = ?", [TASK])
        task = json.loads(body)
        call = task["calls"]["0"]
        call["response"] = {"request_id": call["request"]["request_id"], "approved": True, "text": ""}
        call["in_flight"] = in_flight
        task["status"] |= {"state": "WORKING", "text": "", "request": None}
        change = "UPDATE harness_tasks SET state = 'WORKING', busy = 1, body = ? WHERE task = ?"
        store.execute(change, [json.dumps(task), TASK])

    return edit


async def ending(desk):
    async def completed():
        return (task := await desk.get(TASK)).state == "COMPLETED" and task

    return await eventually(completed)


async def test_a_call_that_was_approved_and_not_begun_is_made_once(settings_for):
    settings, refunds = settings_for(RECORDING, approved(in_flight=None)), []
    async with desk_and_ledger(settings, refunds, ledger_answers=True) as desk:
        assert (await ending(desk)).text == "refund / paid"
    assert refunds == ["48213"]


async def test_a_call_that_was_under_way_is_unknown_and_its_repeat_says_so(settings_for):
    settings, refunds = settings_for(RECORDING, approved(IN_FLIGHT)), []
    async with desk_and_ledger(settings, refunds, ledger_answers=True) as desk:
        task = await ending(desk)
        assert "Outcome unknown" in task.text
        repeat = await desk.send("refund", context_id=task.context_id)
        assert "may already have taken effect" in repeat.request["text"]
    assert refunds == []
