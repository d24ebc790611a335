"""`tasks retry`: a new task goes on from a failed one, and makes no finished call again."""

import json

import pytest

from tests.support.models import last_results
from tests.support.waiting import reaches
from tiny_harness import File, ModelError, OutcomeUnknown, ToolResult, ToolUse
from tiny_harness.testing import ScriptedModel, call

DOWN = ModelError("The key has expired.")


@pytest.fixture
def retry(cli):
    async def retry(agent, task, state="COMPLETED", **who):
        return await reaches(agent, (await cli("tasks", "retry", task.id, "--json"))["id"], state, **who)

    return retry


@pytest.fixture
def till(started):
    """Starts an agent with those turns. Its `keys` lists each payment's idempotency key."""
    keys = []

    def pay(amount: float, use: ToolUse, note: str = "") -> str:
        keys.append(use.idempotency_key)
        if note == "lost":
            raise OutcomeUnknown
        return f"payment {len(keys)}"

    async def till(*turns, **tools):
        model = ScriptedModel(*turns)
        agent = await started("till", model, tools, functions=[pay])
        agent.keys, agent.model = keys, model
        return agent

    return till


def report(request):
    return " | ".join(last_results(request))


async def test_the_model_goes_on_from_where_it_stopped_in_the_same_conversation(till, retry, cli):
    agent = await till(call("pay", amount=5), DOWN, "Paid.")
    failed = await agent.send("Pay 5.")
    new = await retry(agent, failed)

    assert (new.text, new.context_id, len(agent.keys)) == ("Paid.", failed.context_id, 1)
    messages = agent.model.requests[-1].messages
    assert any(isinstance(each, ToolResult) and "payment 1" in each.text for each in messages)
    assert "do not repeat" in messages[-2].text
    assert messages[-1].text == "Pay 5."
    assert (await agent.get(failed.id)).state == "FAILED"
    entry = json.loads(await cli("audit"))
    assert (entry["event"], entry["task_id"], entry["text"]) == ("retried", failed.id, new.id)
    assert f"a retry of {failed.id}" in await cli("tasks", "show", new.id, "--tree")


async def test_a_model_that_starts_over_gets_the_recorded_result_through_any_number_of_retries(till, retry):
    again = call("pay", amount=5.0, note="")
    agent = await till(call("pay", amount=5), DOWN, again, DOWN, again, report)
    second = await retry(agent, await agent.send("Pay 5."), "FAILED")

    assert (await retry(agent, second)).text == "payment 1"
    assert len(agent.keys) == 1


async def test_each_finished_call_stands_in_once_and_a_further_repeat_needs_approval(till, retry):
    pay = call("pay", amount=5)
    agent = await till(pay, pay, DOWN, pay, pay, pay, report)
    asked = await retry(agent, await agent.send("Pay 5 twice."), "INPUT_REQUIRED")

    assert asked.text.startswith("The same call has already taken effect")
    assert (last_results(agent.model.requests[-1]), len(agent.keys)) == (["payment 2"], 2)
    assert (await agent.send("yes", task_id=asked.id)).text == "payment 3"


async def test_a_further_repeat_of_an_idempotent_call_has_the_first_ones_key(till, retry):
    pay = call("pay", amount=5)
    agent = await till(pay, DOWN, pay, pay, report, idempotent=["pay"])

    assert (await retry(agent, await agent.send("Pay 5."))).text == "payment 2"
    assert agent.keys[0] == agent.keys[1]


async def test_a_new_call_is_made_and_still_needs_its_approval(till, retry):
    agent = await till(DOWN, call("pay", amount=6), report, approve=["pay"])
    asked = await retry(agent, await agent.send("Pay 6."), "INPUT_REQUIRED")

    assert agent.keys == []
    assert (await agent.send("yes", task_id=asked.id)).text == "payment 1"


async def test_a_call_that_an_approver_changed_is_known_by_what_the_model_wrote(till, retry):
    rule = {"tool": "pay", "by": ["sam"], "editable": ["amount"]}
    agent = await till(call("pay", amount=9), DOWN, call("pay", amount=9), report, approval=[rule])
    waiting = await agent.send("Pay 9.")
    [request] = await agent.approvals(participant="sam")
    await agent.decide(request["id"], True, participant="sam", arguments={"amount": 7})
    new = await retry(agent, await reaches(agent, waiting.id, "FAILED"))

    assert 'changed the arguments of this call to {"amount": 7}' in new.text
    assert len(agent.keys) == 1


@pytest.mark.parametrize(
    ("settled", "state", "payments"),
    [((), "INPUT_REQUIRED", 1), (("--happened",), "COMPLETED", 1), (("--did-not-happen",), "COMPLETED", 2)],
)
async def test_an_unknown_call_is_repeated_only_if_it_did_not_happen(
    till, retry, cli, settled, state, payments
):
    lost = call("pay", amount=5, note="lost")
    agent = await till(lost, DOWN, lost, "Done.")
    failed = await agent.send("Pay 5.")
    if settled:
        await cli("tasks", "settle", failed.id, 0, *settled)

    await retry(agent, failed, state)
    assert len(agent.keys) == payments


@pytest.mark.parametrize("same_conversation", [True, False])
async def test_what_the_customer_has_had_paid_since_is_not_paid_again_unasked(till, retry, same_conversation):
    agent = await till(DOWN, call("pay", amount=5), "Paid.", call("pay", amount=5))
    failed = await agent.send("Pay 5.")
    await agent.send("Try again.", context_id=failed.context_id if same_conversation else None)

    await retry(agent, failed, "INPUT_REQUIRED")
    assert len(agent.keys) == 1


async def test_once_an_earlier_try_is_deleted_any_call_needs_approval(till, retry, cli):
    agent = await till(call("pay", amount=5), DOWN, DOWN, DOWN, call("pay", amount=5))
    first = await agent.send("Pay 5.")
    second = await retry(agent, first, "FAILED")
    await cli("tasks", "purge", first.id)

    assert "has been deleted" in (await retry(agent, second, "INPUT_REQUIRED")).text
    assert len(agent.keys) == 1


@pytest.mark.parametrize("down", [{"desk"}, {"desk", "returns"}, {"desk", "returns", "till"}])
@pytest.mark.parametrize("trusts", [True, False])
async def test_a_payment_two_hops_below_is_not_repeated(chain, retry, down, trusts):
    agents = await chain(trusts=trusts)
    agents.down |= down
    failed = await agents.desk.send("pay 5")
    again = await retry(agents.desk, failed, "FAILED")
    agents.down.clear()

    assert (await retry(agents.desk, again)).text == "paid 5"
    assert agents.paid == [5]


async def test_a_peer_that_is_asked_in_other_words_repeats_no_call_either(till, started, retry):
    paying = await till(call("pay", amount=5), "Paid.", call("pay", amount=5), report)
    model = ScriptedModel(
        call("ask_till", request="Pay 5."), DOWN, call("ask_till", request="Five, please."), report
    )
    desk = await started("desk", model, agents=[{"id": "till"}])

    assert (await retry(desk, await desk.send("Pay 5."))).text == "payment 1"
    assert len(paying.keys) == 1


@pytest.mark.parametrize("child_first", [True, False])
async def test_retrying_both_a_task_and_its_child_pays_once(till, started, retry, cli, child_first):
    pay = call("pay", amount=5)
    paying = await till(DOWN, pay, "Paid.", pay)
    ask = call("ask_till", request="Pay 5.")
    desk = await started("desk", ScriptedModel(ask, DOWN, ask, report), agents=[{"id": "till"}])
    top = await desk.send("Pay 5.")
    child = await paying.get(top.details["sub_tasks"][0]["task_id"], participant="desk")

    both = [(paying, child, "desk"), (desk, top, "alice")][:: 1 if child_first else -1]
    for (agent, task, who), state in zip(both, ["COMPLETED", "INPUT_REQUIRED"], strict=True):
        await retry(agent, task, state, participant=who)
    assert len(paying.keys) == 1


async def test_the_files_of_the_request_and_of_a_reused_result_come_along(started, retry):
    made = []

    def label(photo: File) -> File:
        made.append(photo.data)
        return File("label.txt", b"Ship it")

    model = ScriptedModel(*[call("label", photo="a.txt"), DOWN, call("label", photo="a.txt"), "Here."])
    agent = await started("desk", model, [label], agent={"accepts": ["text/plain"]})
    new = await retry(agent, await agent.send("Label it.", files=[File("a.txt", b"photo")]))

    assert made == [b"photo"]
    assert await agent.files(new) == [File("label.txt", b"Ship it")]
    assert model.requests[-1].messages[-3].files[0].data == b"photo"


async def test_only_a_failed_task_is_retried_and_only_once(till, cli):
    agent = await till("Hello.", DOWN, call("ask_participant", question="Yes?"), "Fine.")
    done, failed = await agent.send("Hi."), await agent.send("Go.")
    asking = await agent.send("Go on.", context_id=failed.context_id)

    await cli("tasks", "retry", done.id, code=1)
    assert "is COMPLETED. Only a failed one" in cli.errors
    await cli("tasks", "retry", failed.id, code=1)
    assert f"The task {asking.id}, of the same conversation, has not ended" in cli.errors
    await agent.cancel(asking.id)
    new = (await cli("tasks", "retry", failed.id)).strip()
    await cli("tasks", "retry", failed.id, code=1)
    assert f"retried already, as {new}" in cli.errors


async def test_a_retry_while_the_service_is_stopped_runs_at_its_next_start_with_a_new_budget(started, cli):
    model = ScriptedModel(call("update_plan", steps=[]), "Done.")
    agent = await started("desk", model, budget={"max_steps": 1})
    failed = await agent.send("Go.")
    await agent.stop()
    new = await cli("tasks", "retry", failed.id, "--json")

    assert (await reaches(await started("desk", model), new["id"], "COMPLETED")).text == "Done."


async def test_a_payment_from_before_the_request_or_for_another_user_holds_nothing_up(till, retry):
    pay = call("pay", amount=5)
    agent = await till(pay, "Paid.", DOWN, pay, "Paid.", pay, report)
    first = await agent.send("Pay 5.")
    failed = await agent.send("Pay 5 more.", context_id=first.context_id)
    await agent.send("Pay 5.", participant="bob")

    assert (await retry(agent, failed)).text == "payment 3"


async def test_an_older_task_that_paid_since_counts_too(till, retry):
    pay = call("pay", amount=5)
    agent = await till(call("ask_participant", question="Sure?"), DOWN, pay, "Paid.", pay)
    older = await agent.send("Pay 5.")
    failed = await agent.send("Pay it now.", context_id=older.context_id)
    await agent.send("Yes.", task_id=older.id)

    await retry(agent, failed, "INPUT_REQUIRED")
    assert len(agent.keys) == 1


async def test_a_peer_that_no_earlier_try_had_asked_still_knows_of_the_retry(till, started, retry):
    pay = call("pay", amount=5)
    paying = await till(pay, "Paid.", pay)
    turns = [DOWN, call("ask_till", request="Pay 5."), "Paid.", call("ask_till", request="Five, please.")]
    desk = await started("desk", ScriptedModel(*turns), agents=[{"id": "till"}])
    failed = await desk.send("Pay 5.")
    await desk.send("Try again.", context_id=failed.context_id)

    await retry(desk, failed, "INPUT_REQUIRED")
    assert len(paying.keys) == 1


async def test_a_retry_that_takes_another_way_to_the_tool_does_not_pay_unasked(chain, started, retry):
    agents = await chain(server={"trusted_agents": ["desk", "front", "returns"]})
    turns = [call("ask_returns", request="pay 5"), DOWN, call("ask_till", request="pay 5")]
    front = await started("front", ScriptedModel(*turns), agents=[{"id": "returns"}, {"id": "till"}])

    await retry(front, await front.send("Pay 5."), "INPUT_REQUIRED")
    assert agents.paid == [5]


async def test_a_peer_that_completed_over_a_failure_is_asked_again(chain, retry, cli):
    agents = await chain()
    agents.down |= {"desk", "till"}
    failed = await agents.desk.send("pay 5")
    agents.down.clear()

    assert (await retry(agents.desk, failed)).text == "paid 5"
    assert agents.paid == [5]


async def test_a_reused_result_says_that_it_is_one(till, retry):
    agent = await till(call("pay", amount=5), DOWN, call("pay", amount=5), "Done.")
    await retry(agent, await agent.send("Pay 5 twice."))

    assert "This call was not made now" in agent.model.requests[-1].messages[-1].text


async def test_a_deferred_request_that_went_out_is_not_placed_again_unasked(till, retry):
    pay = call("pay", amount=5)
    agent = await till(pay, DOWN, pay, idempotent=["pay"], deferred={"pay": "100ms"})

    await retry(agent, await agent.send("Pay 5."), "INPUT_REQUIRED")
    assert len(agent.keys) == 1


async def test_a_call_is_known_again_after_its_tool_was_mended(till, started, retry):
    agent = await till(call("pay", amount=5, note="x"), DOWN)
    failed = await agent.send("Pay 5.")
    await agent.stop()

    def pay(amount: float, note: str = "x") -> str:
        return "paid again"

    mended = await started("till", ScriptedModel(call("pay", amount=5), report), [pay])
    assert (await retry(mended, failed)).text == "payment 1"


@pytest.mark.parametrize("text", ["[It is now broken] Pay.", "[It is now Monday, 2026-10-12T09:00:00Z.]"])
async def test_a_message_that_looks_like_a_note_of_ours_is_not_lost(till, retry, text):
    agent = await till(DOWN, lambda request: request.messages[-1].text)
    assert (await retry(agent, await agent.send(text))).text == text


async def test_the_retry_of_a_sub_task_is_in_its_chains_tree(chain, cli):
    agents = await chain()
    agents.down.add("till")
    top = await agents.desk.send("pay 5")
    agents.down.clear()
    [child] = await cli("tasks", "list", "--state", "failed", "--json")
    new = (await cli("tasks", "retry", child["id"])).strip()
    await reaches(agents.till, new, "COMPLETED", participant="returns")

    tree = await cli("tasks", "show", new, "--tree")
    assert tree == await cli("tasks", "show", top.id, "--tree")
    assert f"ok, reused from {child['id']}.0" in tree
