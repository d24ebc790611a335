"""An operator settles what nobody could tell. The model, the audit record and the metrics learn of it."""

import json
from functools import partial

import anyio
import pytest

from tests.support import desk
from tests.support.models import relay
from tests.support.operations import settle_call, show_task
from tests.support.peers import foreign_peer, methods
from tests.support.peers import said as said_by
from tests.support.process import Process, details_of, run_command, until
from tests.support.waiting import eventually
from tiny_harness import HarnessError, Participant, Reply
from tiny_harness.testing import ScriptedModel, call

SAM = Participant("sam")


@pytest.fixture
def lossy(start):
    """Starts an agent whose first refund loses its answer."""
    tries = []

    def refund(amount: int) -> str:
        tries.append(amount)
        if len(tries) == 1:
            raise TimeoutError
        return "refunded"

    return partial(start, tools=[refund])


def said(request):
    return "\n".join(message.text for message in request.messages)


async def test_a_call_that_did_not_happen_may_be_made_again_unasked(lossy):
    model = ScriptedModel(call("refund", amount=5), "Unsure.", call("refund", amount=5), "Done.")
    agent = await lossy(model)
    first = await agent.send("Refund.")
    await settle_call(agent.harness.settings, first.id, "0", SAM, happened=False)

    assert (await agent.send("Try again.", context_id=first.context_id)).text == "Done."
    assert "it did not take effect" in said(model.requests[2])
    assert "Outcome unknown" not in said(model.requests[2])


async def test_a_call_that_happened_is_told_to_the_model_and_a_repeat_still_needs_approval(lossy):
    model = ScriptedModel(call("refund", amount=5), "Unsure.", call("refund", amount=5))
    agent = await lossy(model)
    first = await agent.send("Refund.")
    await settle_call(agent.harness.settings, first.id, "0", SAM, happened=True, result="Payment 77")

    assert (await agent.send("Well?", context_id=first.context_id)).state == "INPUT_REQUIRED"
    assert "it did take effect" in said(model.requests[2])
    assert "Payment 77" in said(model.requests[2])
    [shown] = (await show_task(agent.harness.settings, first.id))["calls"]
    assert (shown["outcome"], shown["settled"]) == ("unknown", "ok")


async def test_a_settlement_reaches_a_task_that_is_still_open(lossy):
    model = ScriptedModel(call("refund", amount=5), call("ask_participant", question="Wait?"), "Done.")
    agent = await lossy(model)
    asked = await agent.send("Refund.")
    await settle_call(agent.harness.settings, asked.id, "0", SAM, happened=True)
    await agent.send("No.", task_id=asked.id)

    assert "it did take effect" in said(model.requests[2])


async def test_a_settlement_reaches_a_conversation_that_was_summarised_since(lossy):
    def think(request):
        if not request.tools:
            return "A refund was tried."
        return call("refund", amount=5) if request.messages[-1].text == "Refund." else Reply("Well. " * 300)

    model = ScriptedModel(think)
    agent = await lossy(model, context={"compaction_fraction": 0.01})
    first = await agent.send("Refund.")
    for _ in range(10):
        await agent.send("Go on.", context_id=first.context_id)
    assert "Outcome unknown" not in said(model.requests[-1])
    await settle_call(agent.harness.settings, first.id, "0", SAM, happened=True)
    seen = len(model.requests)
    await agent.send("Go on.", context_id=first.context_id)

    assert 'refund({"amount": 5}) was unknown at first, but it did take effect' in said(model.requests[seen])


async def test_only_an_unknown_call_can_be_settled_and_only_once(lossy):
    agent = await lossy(ScriptedModel(call("refund", amount=5), call("refund", amount=6), "Done."))
    settle = partial(settle_call, agent.harness.settings, (await agent.send("Refund.")).id, by=SAM)

    for wrong in ("1", "7", "refund", "-1"):
        with pytest.raises(HarnessError, match=r"by its number: 0 \(refund\)"):
            await settle(wrong, happened=True)
    await settle("0", happened=True)
    with pytest.raises(HarnessError, match="This task has none"):
        await settle("0", happened=False)


@pytest.mark.long
def test_the_command_settles_a_call_that_a_crash_cut_off(tmp_path, temporal_address):
    desk.write_agent(tmp_path, "desk", desk.REFUND_TOOL + desk.remote(temporal_address, tmp_path.name))
    where = ("--config", tmp_path, "--state-dir", tmp_path / "state")

    def metrics():
        lines = service.get("/metrics").text.splitlines()
        ours = [line for line in lines if line.startswith(("tiny_harness_unknown", "tiny_harness_settle"))]
        return {line.partition("{")[0]: float(line.split()[-1]) for line in ours}

    with Process("supervise", tmp_path, state_dir=tmp_path / "state") as service:
        task = service.agent("desk").send(desk.call("refund", path=tmp_path / "paid"), wait=False)["id"]
        until((tmp_path / "paid").exists)
        service.kill()
        service.start()
        assert details_of(service.agent("desk").wait_for(task))["tool_calls"][0]["outcome"] == "unknown"
        assert metrics() == {"tiny_harness_unknown_calls": 1}

        unsaid = run_command("tasks", "settle", task, 0, *where)
        assert (unsaid.returncode, "either --happened or --did-not-happen" in unsaid.stderr) == (2, True)
        settled = run_command("tasks", "settle", task, 0, "--happened", "--participant", "sam", *where)
        assert settled.stdout == f"Settled call 0 of {task}: it happened.\n"
        assert metrics() == {"tiny_harness_unknown_calls": 0, "tiny_harness_settlements_total": 1}

    shown = run_command("tasks", "show", task, *where).stdout
    assert ["0", "refund", "settled", "unknown", "ok", f"{task}.0"] in map(str.split, shown.splitlines())
    assert "It happened, says the operator." in shown
    entry = json.loads(run_command("audit", *where).stdout)
    assert (entry["event"], entry["by"], entry["happened"]) == ("settled", "sam", True)


async def test_a_delegation_that_is_canceled_before_its_acknowledgement_is_settled_by_its_child(start):
    canceled = anyio.Event()

    async def hold_back(request):
        if request.body:
            await canceled.wait()

    async def work(context, updater):
        await updater.requires_input(said_by(updater, "Which currency?"))

    async with foreign_peer(work, intercept=hold_back) as peer:
        agent = await start(relay("b"), agents=[{"id": "b", "url": peer.url}])
        task = await agent.send("Go.", wait=False)
        await eventually(lambda: methods(peer))
        await agent.cancel(task.id)
        canceled.set()

        async def ended():
            [made] = (await show_task(agent.harness.settings, task.id))["calls"]
            return made["state"] in ("done", "settled") and made

        made = await eventually(ended)
    assert (made["outcome"], made["settled"]) == ("unknown", "ok")
