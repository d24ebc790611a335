"""With `on_answer`, nothing that the agent says reaches the user unscreened."""

import json

import pytest

from tests.screens.guard import outbound, pii
from tests.screens.test_messages import CARD, has_card, kept_of
from tests.support.a2a import answer_in, calling, rest_of
from tests.support.bank import bank
from tests.support.models import Held, calls_then_reports, relay
from tests.support.providers import APIS, Say, fake_provider
from tests.support.receiver import receiving
from tests.support.waiting import eventually, reaches
from tiny_harness import ModelError, Plugin, Reply, ToolCall, Usage
from tiny_harness.testing import ScriptedModel, call


def pay(to: str) -> str:
    return "paid"


async def test_an_answer_is_held_back_until_it_is_screened(start):
    model = ScriptedModel(["Your card is 4242 42", "42 4242 4242."])
    agent = await start(model, plugins=[outbound])
    async with calling(agent) as caller:
        events = await rest_of(caller.stream("Which card?"))
        await caller.send("Thanks.", context_id=events[0].task.context_id)
    assert answer_in(events) == model.requests[1].messages[1].text == "Your card is [card]."
    assert "4242 42" not in str(events)


@pytest.mark.parametrize("api", APIS)
async def test_a_rewritten_reply_keeps_its_reasoning_and_no_copy_of_its_words(start, api):
    plan = {"steps": [{"name": CARD, "state": "done"}]}
    with fake_provider(Say(f"I see {CARD}.", [("update_plan", plan)], think=True), Say("Done.")) as provider:
        table = {"model": "small", "base_url": provider.url}
        openai = table | {"api": api, "base_url": f"{provider.url}/v1"}
        agent = await start(
            plugins=[outbound], **{"anthropic": table} if api == "messages" else {"openai": openai}
        )
        task = await agent.send("Go.")
    _, second = (json.dumps(request.body) for request in provider.requests)
    assert task.text == "Done." and "I see [card]." in second
    assert not has_card(second + await kept_of(agent, task))


async def test_interim_text_plans_questions_and_sleeps_are_screened_in_tasks_and_pushes(start):
    model = ScriptedModel(
        [
            f"Looking at {CARD}.",
            call("update_plan", steps=[{"name": f"Check {CARD}", "state": "pending"}]),
            call(CARD),
            call("ask_participant", question=f"Is it\n{CARD}?", options=[CARD, "no"]),
        ],
        call("sleep", seconds=3600, reason=f"For {CARD}"),
    )
    server = {"push_allow_hosts": ["127.0.0.1"]}
    agent = await start(model, {"builtin": ["sleep"]}, plugins=[outbound], server=server)
    async with receiving() as receiver, calling(agent, participant="alice") as caller:
        asked = await caller.send(
            "Go.", configuration={"task_push_notification_config": {"url": receiver.url}}
        )
        assert (asked.request["text"], asked.request["options"]) == ("Is it\n[card]?", ["[card]", "no"])
        assert (await agent.send("no", task_id=asked.id)).request["note"] == "For [card]"
        await eventually(lambda: b"For [card]" in b"".join(post.body for post in receiver.posts))
    kept = await kept_of(agent, asked)
    assert "Looking at [card]." in kept and "Check [card]" in kept
    assert not has_card(kept + str(receiver.posts))


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("The forbidden thing.", "We do not discuss that."),
        ("I crash.", "The answer could not be checked, so it was not let through."),
    ],
)
async def test_a_refused_step_fails_its_task_with_the_reason_and_makes_no_call(start, said, reason):
    refund, paid = bank()
    model = ScriptedModel(Reply(said, (call("refund", amount=1),), Usage(7, 3)))
    agent = await start(model, [refund], plugins=[outbound], server={"details_for": []})
    task = await agent.send("Go.")
    assert (task.state, task.text, paid) == ("FAILED", reason, [])
    kept = await kept_of(agent, task)
    assert said not in kept and '"input_tokens": 7' in kept


async def test_a_commands_output_and_a_models_error_are_screened(start):
    agent = await start(ScriptedModel(ModelError(f"Cannot read {CARD}")), plugins=[pii])
    assert (await agent.send("/card")).text == "It is [card]"
    assert (await agent.send("Go.")).text == "The model call failed: Cannot read [card]"


async def test_all_that_a_peer_shows_is_screened_and_it_still_gets_its_whole_request(start):
    vault = ScriptedModel("Locked.")
    await start(vault, id="vault")
    long = call("ask_vault", request="x" * 185 + " " + CARD)
    inner = ScriptedModel(
        [f"Trying {CARD}.", call("ask_vault", request=f"Open {CARD}"), long],
        call("ask_participant", question=f"Is it {CARD}?", options=[CARD]),
        call("sleep", seconds=3600, reason=CARD),
        "Done.",
    )
    await start(inner, {"builtin": ["sleep"]}, id="inner", agents=[{"id": "vault"}])
    turns = iter(range(1000))  # A screen need not give the same words twice.
    counting = Plugin("count", on_answer=lambda s: f"{s.text} {next(turns)}" if "Is it" in s.text else None)
    model = calls_then_reports(call("ask_inner", request=f"Charge {CARD}"))
    desk = await start(model, plugins=[outbound, counting], agents=[{"id": "inner"}])

    async with calling(desk, participant="alice") as caller:
        events = await rest_of(caller.stream("Go."))
    asked = await desk.get(events[0].task.id)
    assert (asked.request["text"], asked.request["options"]) == ("Is it [card]? 0", ["[card]"])
    asleep = await desk.send("yes", task_id=asked.id)
    assert asleep.request["note"] == "[card]"
    await desk.send("Wake up.", task_id=asked.id, wait=False)
    shown = str([events, asleep, await reaches(desk, asked.id, "COMPLETED")])
    assert "Charge [card]" in shown and "Open [card]" in shown and "[withheld]" in shown
    assert not has_card(shown) and inner.requests[0].messages[-1].text == f"Charge {CARD}"


@pytest.mark.parametrize(
    ("said", "shown"), [(f"Trying {CARD}.", "Trying [card]."), ("forbidden", "[withheld]")]
)
async def test_a_peers_progress_is_screened(start, said, shown):
    async def linger() -> str:
        return await held(None)

    held = Held()
    await start(ScriptedModel([said, call("linger")], "Done."), [linger], id="inner")
    desk = await start(relay("inner"), plugins=[outbound], agents=[{"id": "inner"}])
    task = await desk.send("Go.", wait=False)

    async def is_shown():
        return (await desk.get(task.id)).text == f"inner: {shown}"

    await eventually(is_shown)
    held.released.set()
    await reaches(desk, task.id, "COMPLETED")


@pytest.mark.parametrize("turn", [call("pay", to=CARD), call("ask_participant", question="forbidden?")])
async def test_a_peers_request_that_cannot_be_shown_ends_the_delegation(start, turn):
    await start(calls_then_reports(turn), {"approve": ["pay"]}, functions=[pay], id="inner")
    task = await (await start(relay("inner"), plugins=[outbound], agents=[{"id": "inner"}])).send("Go.")
    assert "may not be shown" in task.text and task.details["sub_tasks"][0]["state"] == "CANCELED"
    assert not has_card(str(task)) and "forbidden" not in str(task)


async def test_a_peers_approval_that_the_screen_leaves_alone_is_shown_as_it_is(start):
    await start(calls_then_reports(call("pay", to="bob")), {"approve": ["pay"]}, functions=[pay], id="inner")
    desk = await start(relay("inner"), plugins=[outbound], agents=[{"id": "inner"}])
    asked = await desk.send("Go.")
    assert asked.request["arguments"] == {"to": "bob"}
    assert (await desk.send("yes", task_id=asked.id)).text == "paid"


async def test_an_approval_is_shown_exactly_or_not_at_all(start):
    async def paying(name, plugin, **rule):
        model, rules = calls_then_reports(call("pay", to=CARD)), {"approval": [{"tool": "pay", **rule}]}
        agent = await start(model, rules, functions=[pay], plugins=[plugin], id=name)
        return agent, await agent.send("Pay.")

    _, task = await paying("strict", outbound)
    assert task.details["tool_calls"] == [{"name": "pay", "outcome": "denied"}] and not has_card(str(task))

    lenient = Plugin(
        "x", on_answer=lambda said: None if said.kind == "approval" else outbound.on_answer(said)
    )
    _, task = await paying("lenient", lenient)
    assert task.request["arguments"] == {"to": CARD}

    agent, task = await paying("staffed", outbound, by=["sam"])
    assert has_card(json.dumps(await agent.approvals(participant="sam"))) and not has_card(str(task))


async def test_no_wrapping_hides_a_typed_answer_and_no_broken_question_is_kept(start, tmp_path):
    (schema := tmp_path / "any.json").write_text('{"type": "object"}')
    answer = json.dumps({"card": f"It is\n{CARD}"})
    model = ScriptedModel(
        Reply(calls=(ToolCall("ask_participant", f'{{"question": "Is it {CARD}'),)),
        f"\N{NO-BREAK SPACE}{answer}",
        f"```json\n```json\n{answer}\n```\n```",
        answer,
    )
    agent = await start(model, plugins=[outbound], agent={"output": str(schema)})
    first, second = await agent.send("Go."), await agent.send("Go.")
    assert first.text == second.text == json.dumps({"card": "It is\n[card]"})
    assert not has_card(await kept_of(agent, first))
