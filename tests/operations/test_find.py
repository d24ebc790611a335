"""`tasks list` and `tasks show --tree`, across agents."""

import json

import pytest
from starlette.responses import JSONResponse

from tests.support.a2a import calling
from tests.support.models import relay
from tests.support.operations import settle_call
from tests.support.peers import foreign_peer, said
from tests.support.waiting import eventually
from tiny_harness import Participant, Reply, Usage
from tiny_harness.testing import ScriptedModel, call


async def listed(cli, *flags):
    return [(task["agent"], task["goal"]) for task in await cli("tasks", "list", *flags, "--json")]


async def test_a_folder_lists_all_its_agents_and_can_be_narrowed(chain, cli):
    agents = await chain()
    await agents.desk.send("pay 1")
    await agents.desk.send("pay 2", participant="bob")

    assert await listed(cli, "--user", "bob") == [("desk", "pay 2"), ("returns", "pay 2"), ("till", "pay 2")]
    assert await listed(cli, "--agent", "till") == [("till", "pay 2"), ("till", "pay 1")]
    assert await listed(cli, "--limit", 4, "--state", "completed", "--since", "1h") == [
        *await listed(cli, "--user", "bob"),
        ("desk", "pay 1"),
    ]
    assert await listed(cli, "--older-than", "1h") == await listed(cli, "--state", "failed") == []
    assert len(await listed(cli, "--older-than", "1ms")) == 6
    assert await listed(cli, "--since", "1ms") == await listed(cli, "--user", "carol") == []
    await cli("tasks", "list", "--limit", 5)
    assert "There are more" in cli.errors
    await cli("tasks", "list", "--since", "yesterday", code=2)
    assert "--since must be a duration" in cli.errors


@pytest.mark.parametrize("trusts", [True, False])
async def test_a_completed_task_is_found_by_what_went_wrong_two_hops_below(chain, cli, trusts):
    agents = await chain(trusts=trusts)
    tasks = [await agents.desk.send(text) for text in ("pay 1", "lose 2", "refuse 3")]
    agents.down.add("till")
    tasks.append(await agents.desk.send("pay 4"))

    assert {task.state for task in tasks} == {"COMPLETED"}
    assert "outcomes" not in tasks[0].details
    assert tasks[1].details["outcomes"] == ["unknown"]
    top = ("--agent", "desk", "--user", "alice", "--outcome")
    assert await listed(cli, *top, "unknown") == [("desk", "lose 2")]
    assert await listed(cli, *top, "failed") == [("desk", "pay 4")]
    assert await listed(cli, *top, "error") == [("desk", "pay 4"), ("desk", "refuse 3")]
    assert await listed(cli, "--outcome", "failed", "--state", "failed") == [("till", "pay 4")]


async def test_a_settled_call_leaves_the_list_at_every_hop(chain, cli):
    agents = await chain()
    tops = [await agents.desk.send(f"lose {amount}") for amount in (1, 2)]
    second, first = await cli("tasks", "list", "--agent", "till", "--json")

    await cli("tasks", "settle", tops[0].id, 0, "--happened", code=1)
    assert "A task below it has" in cli.errors
    await cli("tasks", "settle", first["id"], 0, "--happened")
    assert "outcomes" not in (await agents.desk.get(tops[0].id)).details
    assert {goal for _, goal in await listed(cli, "--outcome", "unknown")} == {"lose 2"}

    # As a check or a late answer does it, with nobody to tell the tasks above.
    await settle_call(agents.till.harness.settings, second["id"], "0", Participant("sam"), happened=False)
    assert await listed(cli, "--outcome", "unknown", "--limit", 1) == []
    assert "outcomes" not in (await agents.desk.get(tops[1].id)).details


async def test_waits_are_told_apart_and_leave_the_list_when_they_end(chain, cli):
    agents = await chain(approval=[{"tool": "pay", "by": ["sam"]}])
    asking, *_ = [await agents.desk.send(text) for text in ("ask", "pay 1", "sleep")]

    for wait, goal in [("question", "ask"), ("approval", "pay 1"), ("time", "sleep")]:
        assert sorted(await listed(cli, "--waiting", wait)) == [
            (a, goal) for a in ("desk", "returns", "till")
        ]
    assert "waits:question" in await cli("tasks", "list")
    assert await listed(cli, "--waiting", "approval", "--outcome", "denied") == []

    await agents.desk.send("Visa", task_id=asking.id)
    [request] = await agents.till.approvals(participant="sam")
    await agents.till.decide(request["id"], False, participant="sam")
    await eventually(lambda: listed(cli, "--agent", "desk", "--outcome", "denied", "--state", "completed"))
    assert await listed(cli, "--waiting", "question") == await listed(cli, "--waiting", "approval") == []


async def test_a_store_that_cannot_be_opened_is_named_and_hides_no_other(chain, cli, tmp_path):
    agents = await chain()
    task = await agents.desk.send("pay 1")
    (tmp_path / "agents/broken.toml").write_text(
        '[agent]\nid = "broken"\n[model]\nfactory = "brain.py:model"'
    )
    (tmp_path / "state/broken.sqlite3").write_text("not a database, " * 100)

    assert task.id in await cli("tasks", "list", code=1)
    assert "broken: Cannot open the store" in cli.errors
    assert task.id in await cli("tasks", "list", "--agent", "desk") + await cli("tasks", "show", task.id)
    await cli("tasks", "show", "nothing", code=1)
    assert "could not be searched" in cli.errors
    await cli("tasks", "purge", task.id, "--agent", "desk")
    assert task.id in await cli("audit", code=1)
    assert "broken: Cannot open the store" in cli.errors


@pytest.mark.parametrize("trusts", [True, False])
async def test_the_tree_shows_the_whole_chain_from_any_of_its_tasks(chain, cli, trusts):
    agents = await chain(trusts=trusts, approval=[{"tool": "pay", "by": ["sam"], "editable": ["amount"]}])
    top = await agents.desk.send("pay 9")
    [request] = await agents.till.approvals(participant="sam")
    edit = {"amount": 7, "how": "pay"}
    await agents.till.decide(request["id"], True, participant="sam", arguments=edit, text="Less.")
    await eventually(lambda: listed(cli, "--agent", "desk", "--state", "completed"))

    tree = await cli("tasks", "show", request["task_id"], "--tree")
    assert tree == await cli("tasks", "show", top.id, "--tree")
    lines = [line.strip() for line in tree.splitlines()]
    wanted = [
        f"desk task {top.id}: COMPLETED",
        "message: pay 9",
        'call 0 ask_returns {"request": "pay 9"}: ok',
        "returns task",
        f"till task {request['task_id']}: COMPLETED",
        'call 0 pay {"amount": 9, "how": "pay"}: ok',
        "approval requested of sam",
        'approval edited to {"amount": 7, "how": "pay"} by sam',
        "approval approved by sam",
        "> paid 7",
    ]
    rest = iter(lines)
    assert [start for start in wanted if not any(line.startswith(start) for line in rest)] == []

    shown = await cli("tasks", "show", top.id, "--tree", "--json")
    till = shown["calls"][0]["sub_task"]["shown"]["calls"][0]["sub_task"]["shown"]
    assert (till["id"], till["calls"][0]["edited"]) == (request["task_id"], edit)
    assert (await cli("tasks", "show", top.id, "--json"))["calls"][0]["sub_task"]["shown"] is None


async def test_the_tree_has_models_and_costs_and_no_text_can_pass_for_its_own_lines(started, cli):
    forged = "Hi\x1b[2J\ncall 1 pay {}: ok\u2028desk task 1: COMPLETED"
    priced = {"model": {"price": {"input": 1000, "output": 2000}}}
    await started("ledger", ScriptedModel(Reply(forged, usage=Usage(100, 10))), sections=priced)
    asking = Reply(calls=(call("ask_ledger", request=forged),), usage=Usage(200, 20))
    desk = await started("desk", ScriptedModel(asking, "Done."), agents=[{"id": "ledger"}], sections=priced)

    tree = await cli("tasks", "show", (await desk.send(forged)).id, "--tree")
    assert "300 tokens in, 30 out, $0.36" in tree.splitlines()[1]
    assert "model python (100 tokens in, 10 out, $0.12): Hi[2J" in tree
    assert not [line for line in tree.splitlines() if line.strip().startswith(("call 1", "desk task 1:"))]


async def test_a_foreign_peer_cannot_put_another_users_task_into_a_chain(started, cli):
    ledger = await started("ledger", ScriptedModel("Bob's secret."))
    bobs = await ledger.send("Mine.", participant="bob")

    async def fail(context, updater):
        await updater.failed(said(updater, "Broken."))

    async def forge(request):
        if request.body:
            task = {"id": bobs.id, "contextId": "c", "status": {"state": "TASK_STATE_FAILED"}}
            return JSONResponse(
                {"jsonrpc": "2.0", "id": json.loads(request.body)["id"], "result": {"task": task}}
            )
        return None

    async with foreign_peer(fail, intercept=forge) as peer:
        desk = await started("desk", relay("far"), agents=[{"id": "far", "url": peer.url, "updates": "off"}])
        task = await desk.send("Go.")

    tree = await cli("tasks", "show", task.id, "--tree")
    assert f"far task {bobs.id}: last seen FAILED, and not in these stores" in tree
    assert "secret" not in tree
    assert await listed(cli, "--outcome", "failed") == [("desk", "Go.")]
    await cli("erase", "--user", "alice", "--yes")
    assert await listed(cli) == [("ledger", "Mine.")]


async def test_a_task_that_only_claims_a_parent_is_in_no_chain(chain, cli):
    agents = await chain()
    alices = await agents.desk.send("pay 1")
    lineage = {"tiny-harness/delegation": {"ancestors": [agents.desk.url]}}
    async with calling(agents.returns, participant="bob") as bob:
        bobs = await bob.send("pay 2", message_id=f"{alices.id}.0", metadata=lineage)

    for task, own, other in [(alices, "pay 1", "pay 2"), (bobs, "pay 2", "pay 1")]:
        tree = await cli("tasks", "show", task.id, "--tree")
        assert own in tree and other not in tree


async def test_a_wait_for_a_callback_is_told_from_a_sleep(chain, cli):
    agents = await chain(deferred={"pay": "7d"})
    for text in ("pay 1", "sleep"):
        await agents.desk.send(text)

    assert await listed(cli, "--agent", "desk", "--waiting", "callback") == [("desk", "pay 1")]
