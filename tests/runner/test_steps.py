import anyio
import pytest

from tests.support.bank import bank
from tests.support.models import Held
from tests.support.operations import show_task
from tests.support.process import AgentClient
from tests.support.waiting import reaches
from tests.support.workflows import TIMER_SECONDS, waits_on_a_timer
from tiny_harness import Command, ContextTooLong, ModelError, Plugin, Reply, ToolCall, ToolResult, Usage
from tiny_harness.runner.runner import Runner
from tiny_harness.testing import ScriptedModel, call

PLAN = call("update_plan", steps=[{"name": "Check order", "state": "done"}])


async def test_the_plan_and_usage_are_on_the_task(start):
    agent = await start(
        ScriptedModel(Reply(calls=(PLAN,), usage=Usage(5, 1)), Reply("Done.", usage=Usage(7, 2)))
    )

    usage = {"input_tokens": 12, "output_tokens": 3, "cached_input_tokens": 0, "cost_usd": None}
    assert (await agent.send("Check it.")).details == {
        "goal": "Check it.",
        "participants": [{"id": "alice", "role": "reporter"}, {"id": "desk", "role": "assignee"}],
        "sub_tasks": [],
        "plan": {"steps": [{"name": "Check order", "state": "done"}]},
        "tool_calls": [{"name": "update_plan", "outcome": "ok"}],
        "usage": usage,
        "own_usage": usage,
    }


@pytest.mark.parametrize(
    ("turn", "budget", "cause"),
    [
        (PLAN, {"max_steps": 3}, "max_steps (3)"),
        (Reply(calls=(PLAN,), usage=Usage(60, 0)), {"max_tokens": 100}, "max_tokens (100)"),
        (Reply("Half an", stop="cut_off"), {}, "cut off"),
        (Reply("I won't.", stop="refused"), {}, "refused to answer. I won't."),
        (" ", {}, "empty"),
        ([PLAN] * 3000, {}, "over 64 tool calls"),
        (ModelError("overloaded", retryable=True), {}, "after 5 attempts: overloaded"),
        (KeyError("a private detail"), {}, "The model raised KeyError. See"),
        (ContextTooLong("too long"), {}, "too long"),
    ],
)
async def test_a_task_that_cannot_answer_fails_and_names_the_cause(start, turn, budget, cause):
    task = await (await start(ScriptedModel(turn), budget=budget)).send("Go.")

    assert task.state == "FAILED"
    assert cause in task.text


async def test_the_deadline_cuts_a_model_call_short(start, clock):
    agent = await start(ScriptedModel(held := Held()), budget={"deadline": 0.3})
    clock.stop()
    task = await agent.send("Go.", wait=False)
    await held.entered.wait()
    clock.advance(1)

    assert "deadline" in (await reaches(agent, task.id, "FAILED")).text


async def test_the_deadline_also_ends_a_parked_task(start, clock):
    model = ScriptedModel(call("ask_participant", question="Well?"))
    agent = await start(model, budget={"deadline": TIMER_SECONDS})
    clock.stop()
    asked = await agent.send("Go.")
    assert asked.state == "INPUT_REQUIRED"
    await waits_on_a_timer(agent, asked.id)
    clock.advance(2)

    assert "deadline" in (await reaches(agent, asked.id, "FAILED")).text


async def test_a_deadline_beyond_any_timer_does_not_strand_a_parked_task(start):
    agent = await start(ScriptedModel(call("ask_participant", question="Well?"), "Done."))
    client = AgentClient(agent.url)
    metadata = {"tiny-harness/delegation": {"seconds_left": 1e30}}
    asked = await anyio.to_thread.run_sync(lambda: client.send("Go.", metadata=metadata))

    assert (await agent.send("Yes.", task_id=asked["id"])).text == "Done."


async def test_a_stop_does_not_use_up_an_attempt(start):
    held, once = Held(), {"default": {"maximum_attempts": 1}}
    agent = await start(ScriptedModel(held), retries=once)
    task = await agent.send("Go.", wait=False)
    await held.entered.wait()
    await agent.stop()

    assert (
        await reaches(await start(ScriptedModel("Resumed."), retries=once), task.id, "COMPLETED")
    ).text == "Resumed."


async def test_a_stop_does_not_wait_out_its_timeout_for_a_model_call(start, monkeypatch):
    monkeypatch.setattr("tiny_harness.runner.step._STOP_GRACE_SECONDS", 0.05)
    agent = await start(ScriptedModel(held := Held()), server={"stop_timeout": "1h"})
    task = await agent.send("Go.", wait=False)
    await held.entered.wait()
    await agent.stop()

    assert (await reaches(await start(ScriptedModel("Resumed.")), task.id, "COMPLETED")).text == "Resumed."


async def test_a_later_task_sees_a_canceled_one_closed_off(start):
    model = ScriptedModel(call("ask_participant", question="Sure?"), "Hello.")
    agent = await start(model)
    first = await agent.send("Refund me.")
    await agent.cancel(first.id)

    await agent.send("Hi.", context_id=first.context_id)

    messages = model.requests[-1].messages
    assert [message.kind for message in messages] == ["user", "reply", "result", "reply", "user"]
    assert "CANCELED" in messages[3].text


def paired(messages):
    calls = [call.id for message in messages for call in getattr(message, "calls", ())]
    return calls == [message.call_id for message in messages if isinstance(message, ToolResult)]


@pytest.mark.parametrize("window_is_known", [True, False])
async def test_a_long_transcript_is_compacted_and_no_call_is_parted_from_its_result(start, window_is_known):
    pages, refusals = [], []

    def read() -> str:
        pages.append(f"page {len(pages)} " + "word " * 400)
        return pages[-1]

    def turn(request):
        if sum(len(message.text) for message in request.messages) > 14_000:
            refusals.append(request)
            return ContextTooLong("too long")
        if not request.tools:
            return "The user wants all pages read."
        return [call("read"), call("read")] if len(pages) < 20 else "Read."

    model = ScriptedModel(turn)
    window = {"openai": {"model": "m", "base_url": "http://127.0.0.1:1", "context_window_tokens": 4000}}
    agent = await start(model, [read], **(window if window_is_known else {}))

    task = await agent.send("Read all pages.")
    later = await agent.send("Thanks.", context_id=task.context_id)

    assert (task.text, later.text, bool(refusals)) == ("Read.", "Read.", not window_is_known)
    assert all(paired(request.messages) for request in model.requests)
    assert "The user wants all pages read." in model.requests[-1].messages[0].text
    stored = await show_task(agent.harness.settings, task.id)
    assert sum(entry["kind"] == "result" for entry in stored["transcript"]) == 20


async def test_a_message_many_times_the_real_window_is_summarised_in_smaller_pages(start):
    def turn(request):
        if sum(len(message.text) for message in request.messages) > 4_000:
            return ContextTooLong("too long")
        return "Answered." if request.tools else "A long list."

    agent = await start(ScriptedModel(turn))
    first = await agent.send("list " * 8_000)

    assert (first.state, "too long" in first.text) == ("FAILED", True)
    assert (await agent.send("Hello?", context_id=first.context_id)).text == "Answered."


async def test_calls_without_an_id_or_arguments_get_them_and_cut_off_arguments_run_nothing(start):
    ran = []

    def ping(loud: bool = False) -> str:
        ran.append(loud)
        return "pong"

    calls = (ToolCall("ping", ""), ToolCall("ping", '{"loud": tr'), ToolCall("missing"), ToolCall("ping", ""))
    model = ScriptedModel(Reply(calls=calls, stop="cut_off"), "Done.")
    await (await start(model, [ping])).send("Go.")

    _, reply, *results = model.requests[1].messages
    assert [result.outcome for result in results] == ["ok", "error", "error", "error"]
    assert len({call.id for call in reply.calls} - {""}) == 4
    assert paired([reply, *results])
    assert (reply.calls[0].arguments, ran) == ("{}", [False])


async def test_commands_are_answered_without_the_model_and_choices_last_for_the_conversation(start):
    async def whoami(call):
        return f"{call.participant} said {call.arguments}"

    model = ScriptedModel("Hi.")
    agent = await start(
        model,
        commands=[Command("boom", "Fails.", lambda call: 1 / 0)],
        plugins=[Plugin("p", commands=[Command("whoami", "Who am I?", whoami)])],
        openai={"model": "small", "models": ["large"], "base_url": "http://127.0.0.1:1"},
    )

    async def say(text, context_id="c"):
        return (await agent.send(text, context_id=context_id)).text

    assert "/whoami: Who am I?" in await say("/help")
    assert await say("/whoami two words") == "alice said two words"
    assert "The command failed" in await say("/boom")
    assert "Choose from: small, large" in await say("/model huge")
    await say("/model large")
    await say("/effort high")
    assert "Model: large. Effort: high." in await say("/status")
    assert model.requests == []

    await say("/etc/hosts is a file")
    await say("Hello.", "another")
    assert [(r.model, r.effort, len(r.messages)) for r in model.requests] == [
        ("large", "high", 1),
        (None, None, 1),
    ]


@pytest.mark.parametrize(
    ("then", "answer"), [("It is refunded.", "It is refunded."), ("", "its last calls succeeded")]
)
async def test_a_model_that_falls_silent_after_a_call_is_asked_once_to_go_on(start, then, answer):
    refund, paid = bank()
    model = ScriptedModel(["I am refunding it.", call("refund", amount=5)], "", then)

    task = await (await start(model, [refund])).send("Refund.")

    assert (task.state, len(model.requests), len(paid)) == ("COMPLETED", 3, 1)
    assert answer in task.text


async def test_a_model_that_streams_without_end_is_cut_at_the_tasks_max_tokens(start):
    sent = []

    async def endless(request):
        while True:
            request.emit("word " * 20)
            sent.append(100)
            await anyio.lowlevel.checkpoint()

    task = await (await start(ScriptedModel(endless), budget={"max_tokens": 1000})).send("Go.")

    assert (task.state, sum(sent)) == ("FAILED", 8000)
    assert "max_tokens (1000)" in task.text


async def test_a_cancel_just_before_a_call_is_taken_up_is_no_internal_error(start, monkeypatch, caplog):
    advance, over = Runner._advance, anyio.Event()

    async def canceled_first(runner, number):
        await agent.cancel(runner._attempt.task.id)
        try:
            await advance(runner, number)
        finally:
            over.set()

    monkeypatch.setattr(Runner, "_advance", canceled_first)
    agent = await start(ScriptedModel(call("ask_participant", question="Which?")))
    task = await agent.send("Go.")
    await over.wait()
    await agent.stop()

    assert task.state == "CANCELED"
    assert "internal error" not in caplog.text
