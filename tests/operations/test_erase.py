"""`erase`: nothing of the user stays in any store, and nothing of anybody else goes."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.models import relay
from tests.support.peers import foreign_peer, greet, methods, said
from tests.support.waiting import eventually
from tiny_harness import File, HarnessError, Reply, Usage
from tiny_harness.operations import erase
from tiny_harness.store.deletion import Deletion
from tiny_harness.testing import ScriptedModel, call

ERASE = ("erase", "--user", "zelda", "--participant", "olga", "--yes")


def files_with(tmp_path, *words):
    stores = [path for path in (tmp_path / "state").iterdir() if ".sqlite3" in path.name]
    return [(path.name, word) for path in stores for word in words if word.encode() in path.read_bytes()]


async def goals(cli):
    return sorted((task["agent"], task["goal"]) for task in await cli("tasks", "list", "--json"))


async def audit(cli):
    return [json.loads(line) for line in (await cli("audit")).splitlines()]


@pytest.mark.parametrize("trusts", [True, False])
async def test_a_user_is_erased_at_every_hop_and_the_decisions_stay(chain, cli, tmp_path, trusts):
    agents = await chain(trusts=trusts, approval=[{"tool": "pay", "by": ["sam"]}])
    await agents.desk.send("pay 1", participant="bob")
    first = await agents.desk.send("pay 7070707", participant="zelda")
    request = (await agents.till.approvals(participant="sam"))[-1]
    await agents.till.decide(request["id"], True, participant="sam", text="Zelda is a regular.")
    await eventually(lambda: cli("tasks", "list", "--agent", "desk", "--state", "completed", "--json"))
    await agents.desk.send("pay 8080808", participant="zelda", context_id=first.context_id)
    await cli("tasks", "purge", first.id)
    assert files_with(tmp_path, "zelda")

    assert "Nothing was changed" in await cli(*ERASE[:-1], code=2)
    report = await cli(*ERASE, "--json")

    assert (report["tasks"], report["unfinished"]) == ({"desk": 1, "returns": 2, "till": 2}, 3)
    assert await goals(cli) == [("desk", "pay 1"), ("returns", "pay 1"), ("till", "pay 1")]
    assert files_with(tmp_path, "zelda", "Zelda", "7070707", "8080808") == []
    assert agents.paid == [7070707]
    [approved] = [entry for entry in await audit(cli) if entry["event"] == "approved"]
    assert (approved["by"], approved["tool"], approved["user"], approved["arguments"]) == (
        "sam",
        "pay",
        None,
        {},
    )
    assert {entry["by"] for entry in await audit(cli) if entry["event"] == "erased"} == {"olga"}
    assert [each["arguments"]["amount"] for each in await agents.till.approvals(participant="sam")] == [1]
    assert "Erased 0 tasks of zelda." in await cli(*ERASE)


async def test_files_summaries_spending_and_their_own_approvals_go_too(started, cli, tmp_path):
    def think(request):
        if not request.tools:
            return "A summary about zelda."
        is_first = len(request.messages) == 1
        return call("stamp") if is_first else Reply("Well. " * 300, usage=Usage(1, 1))

    def stamp() -> File:
        return File("stamp.txt", b"stamped for zelda")

    agent = await started(
        "desk",
        ScriptedModel(think),
        {"approve": ["stamp"]},
        functions=[stamp],
        agent={"accepts": ["text/plain"]},
        context={"compaction_fraction": 0.01},
        budget={"daily_cost_per_user": 5},
        sections={"model": {"price": {"input": 1, "output": 1}}},
    )
    task = await agent.send("Hi.", participant="zelda", files=[File("id.txt", b"passport 4711")])
    await agent.send("yes", participant="zelda", task_id=task.id)
    for _ in range(8):
        await agent.send("Go on.", participant="zelda", context_id=task.context_id)
    assert len({word for _, word in files_with(tmp_path, "A summary about", "passport", "stamped")}) == 3

    await cli(*ERASE)
    assert files_with(tmp_path, "zelda", "passport") == []


async def test_a_purge_leaves_no_counter_of_a_user_who_has_no_other_task(started, cli, tmp_path):
    agent = await started("desk", ScriptedModel("Hello."))
    task = await agent.send("Hi.", participant="zelda")
    await cli("tasks", "purge", task.id, "--participant", "olga")

    [entry] = await audit(cli)
    assert (entry["event"], entry["by"], entry["user"]) == ("purged", "olga", "zelda")
    with closing(sqlite3.connect(agent.harness.settings.sqlite_path)) as store:
        assert store.execute("SELECT * FROM harness_tallies").fetchall() == []


@pytest.mark.parametrize("deleted", range(6))
async def test_an_erasure_that_is_cut_off_can_be_run_again(chain, cli, tmp_path, monkeypatch, deleted):
    agents = await chain(trusts=False)
    first = await agents.desk.send("pay 7070707", participant="zelda")
    await agents.desk.send("pay 8080808", participant="zelda", context_id=first.context_id)
    await cli("tasks", "purge", first.id)
    real, steps = Deletion.erase, iter(range(deleted))

    async def crash(*arguments):
        if next(steps, None) is None:
            raise HarnessError("Killed.")
        await real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Deletion, "erase", crash)
        patch.setattr(Deletion, "leave_no_trace", crash)
        await cli(*ERASE, code=1)
    await cli(*ERASE)

    assert await goals(cli) == []
    assert files_with(tmp_path, "zelda", "7070707", "8080808") == []


async def test_it_names_a_foreign_peers_task_and_a_call_that_nobody_settled(chain, started, cli):
    agents = await chain()
    await agents.desk.send("lose 5", participant="zelda")
    async with foreign_peer(greet) as peer:
        front = await started("front", relay("far"), agents=[{"id": "far", "url": peer.url}])
        far = (await front.send("Hi.", participant="zelda")).details["sub_tasks"][0]["task_id"]

    report = await cli(*ERASE)
    assert f"Out of reach: the task {far} at far." in report
    assert "Outcome unknown: pay at till, with the idempotency key" in report
    remarks = " ".join(entry["text"] or "" for entry in await audit(cli))
    assert far in remarks
    assert "The outcome of pay" in remarks


async def test_a_task_stays_until_its_foreign_child_is_canceled(started, cli, monkeypatch):
    async def ask(context, updater):
        await updater.requires_input(said(updater, "Which?"))

    async with foreign_peer(ask) as peer:
        front = await started("front", relay("far"), agents=[{"id": "far", "url": peer.url}])
        task = await front.send("Hi.", participant="zelda")
        await front.stop()
        with monkeypatch.context() as patch:
            patch.setattr(erase, "WINDING_UP_SECONDS", 0.1)
            assert f"Not erased: the task {task.id} at front." in await cli(*ERASE, code=1)

        await started("front", relay("far"), agents=[{"id": "far", "url": peer.url}])
        assert "Erased 1 task of zelda" in await cli(*ERASE)
        assert "CancelTask" in methods(peer)


async def test_the_way_to_a_store_that_is_down_is_kept_for_the_next_run(chain, cli, tmp_path):
    agents = await chain(trusts=False)
    await agents.desk.send("pay 7070707", participant="zelda")
    await agents.till.stop()
    store = agents.till.harness.settings.sqlite_path
    content = store.read_bytes()
    store.write_text("not a database, " * 100)

    report = await cli(*ERASE, "--json", code=1)
    assert sorted(each["agent"] for each in report["kept"]) == ["desk", "returns", "till"]
    store.write_bytes(content)
    await cli(*ERASE)
    assert files_with(tmp_path, "zelda", "7070707") == []


async def test_a_purged_task_in_the_middle_hides_neither_its_child_nor_its_own_entries(chain, cli, tmp_path):
    agents = await chain(trusts=False, approve=["pay"])
    top = await agents.desk.send("pay 7070707", participant="zelda")
    await agents.desk.send("yes", task_id=top.id, participant="zelda")
    await cli("tasks", "purge", top.details["sub_tasks"][0]["task_id"])

    assert (await cli(*ERASE, "--json"))["tasks"] == {"desk": 1, "till": 1}
    assert files_with(tmp_path, "zelda", "7070707") == []


async def test_a_sub_task_that_was_out_of_reach_is_erased_by_its_id(chain, cli, tmp_path):
    agents = await chain(trusts=False)
    await agents.desk.send("pay 7070707", participant="zelda")
    bobs = await agents.desk.send("pay 1", participant="bob")
    (file := tmp_path / "agents/returns.toml").rename(hidden := file.with_suffix(".off"))
    [left] = (await cli(*ERASE, "--json"))["out_of_reach"]
    hidden.rename(file)

    await cli(*ERASE, "--task", bobs.id, code=1)
    assert "works for somebody else" in cli.errors
    await cli("erase", "--user", "desk", "--yes", code=1)
    assert "desk is an agent" in cli.errors
    assert (await cli(*ERASE, "--task", left["task_id"], "--json"))["tasks"] == {"returns": 1, "till": 1}
    assert files_with(tmp_path, "zelda", "7070707") == []
    assert (await cli(*ERASE, "--task", left["task_id"], "--json"))["tasks"] == {}
    assert len(await goals(cli)) == 3
