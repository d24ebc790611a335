import json
import threading

import anyio
import pytest

from tests.support.providers import APIS, Fail, Say, fake_provider
from tests.support.waiting import eventually
from tiny_harness import ModelError, ModelRequest, Reply, Settings, ToolCall, UserMessage
from tiny_harness.agent.models import open_models
from tiny_harness.agent.models.failures import failure
from tiny_harness.agent.models.lineup import Lineup
from tiny_harness.config.models import ModelSettings
from tiny_harness.testing import ScriptedModel

DOWN = ModelError("Down.", retryable=True)


def lineup_of(*models, rest=3600):
    """A function that takes one step with these models, and gives its text."""
    lineup = Lineup([(ModelSettings(), model) for model in models], rest)
    request = ModelRequest("", [UserMessage("Hello")], [], lambda _: None)

    async def step():
        return (await lineup.answer(lambda model: model.call(request), None, needs_price=False)).text

    return step


@pytest.mark.parametrize(
    "error",
    [
        failure("Overloaded", 503),
        failure("Slow down", 429),
        failure({"code": "insufficient_quota"}, 429),
        failure("Your credit balance is too low to access the API", 400),
        failure("Pay first", 402),
    ],
)
async def test_the_next_model_answers_while_the_failed_one_rests(error):
    step = lineup_of(first := ScriptedModel(error, "first"), ScriptedModel("second"))
    assert ([await step(), await step()], len(first.requests)) == (["second", "second"], 1)


@pytest.mark.parametrize("error", [failure("Bad key", 401), failure("prompt is too long", 400)])
async def test_what_is_no_outage_goes_to_no_fallback(error):
    with pytest.raises(ModelError) as caught:
        await lineup_of(ScriptedModel(error), ScriptedModel("second"))()
    assert caught.value is error


async def test_after_its_rest_one_step_tries_the_model_and_then_all_use_it():
    entered, released = anyio.Event(), anyio.Event()

    async def slow(request):
        entered.set()
        await released.wait()
        return "first"

    brief = ModelError("Busy.", retryable=True, retry_after=0.01)
    step = lineup_of(ScriptedModel(brief, slow), ScriptedModel("second"))
    await step()
    await anyio.sleep(0.02)
    async with anyio.create_task_group() as group:
        group.start_soon(step)
        await entered.wait()
        assert await step() == "second"
        released.set()
    assert await step() == "first"


async def test_when_all_fail_each_cause_is_told_and_a_resting_model_is_still_asked():
    step = lineup_of(
        ScriptedModel(DOWN, "first"), ScriptedModel(failure("Bad key", 401)), ScriptedModel(DOWN)
    )
    with pytest.raises(ModelError, match=r"Down\..*Bad key.*Down\.") as caught:
        await step()
    assert (caught.value.retryable, await step()) == (True, "first")


async def test_opaque_data_goes_back_only_to_the_model_and_server_that_wrote_it(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-first-0123456789")
    with fake_provider("Hello.") as one, fake_provider("Hello.") as two:
        fallbacks = [two.section("responses"), {"model": {"factory": "unittest.mock:AsyncMock"}}]
        async with open_models(Settings(**one.section("responses"), fallback=fallbacks)) as lineup:
            models = [*lineup.choices, *lineup.fallbacks]
            for model in models[:2]:
                await model.call(ModelRequest("", [UserMessage("Hello")], [], lambda _: None))
    assert [one.requests[0].key, two.requests[0].key] == ["sk-for-the-first-0123456789", ""]

    def readers(source):
        reply = Reply(calls=(ToolCall("f", opaque={"secret": 1}),), opaque={"secret": 2}, source=source)
        request = ModelRequest("", [reply], [], print)
        return [repr(model.addressed(request).messages).count("secret") for model in models]

    assert [readers(model.source("")) for model in models] == [[2, 0, 0], [0, 2, 0], [0, 0, 2]]
    assert readers(None) == [2, 0, 0]


@pytest.mark.parametrize("api", APIS)
async def test_a_fallback_at_another_server_is_never_sent_a_default_key(start, monkeypatch, api):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, "the-default-key")
    with fake_provider(Fail(503, "Down.")) as first, fake_provider("Hello.") as other:
        agent = await start(**first.section(api), fallback=[other.section(api)])
        assert (await agent.send("Hi.")).text == "Hello."

    assert first.requests[0].key == "the-default-key"
    assert "the-default-key" not in str(other.requests[0].headers)


async def test_the_choices_of_model_and_effort_stay_with_the_first_model(start):
    with fake_provider(Fail(503)) as first, fake_provider("Here.") as second:
        agent = await start(
            None,
            **first.section("chat_completions", models=["large"]),
            fallback=[second.section("chat_completions", model="spare", reasoning_effort="low")],
        )
        context = (await agent.send("/model large")).context_id
        await agent.send("/effort high", context_id=context)
        assert (await agent.send("Hello", context_id=context)).text == "Here."
    asked = [(r.body["model"], r.body["reasoning_effort"]) for r in (*first.requests, *second.requests)]
    assert asked == [("large", "high"), ("spare", "low")]


async def test_a_fallback_with_a_small_window_gets_a_summary(start):
    def spare(request):
        return "Noted." if "tools" in request.body else "The customer told a long story."

    with fake_provider(Say("Go on."), Fail(500)) as first, fake_provider(spare) as second:
        small = second.section("chat_completions", context_window_tokens=3000)
        agent = await start(None, **first.section("responses"), fallback=[small])
        context = (await agent.send("story " * 2000)).context_id
        answer = await agent.send("Question two", context_id=context)
    assert (answer.text, len(first.requests)) == ("Noted.", 2)
    assert json.dumps(second.requests[-1].body).count("story") == 1


async def test_a_failed_models_text_is_gone_before_the_next_one_speaks(start):
    was_seen, may_speak = anyio.Event(), threading.Event()

    async def breaks_off(request):
        request.emit("Mistaken start")
        await was_seen.wait()
        return DOWN

    with fake_provider(lambda request: may_speak.wait(60) and "Here.") as spare:
        agent = await start(ScriptedModel(breaks_off), fallback=[spare.section("chat_completions")])
        task = await agent.send("Hello", wait=False)

        async def shown():
            return (await agent.get(task.id)).task.artifacts

        await eventually(shown)
        was_seen.set()
        await eventually(lambda: spare.requests)
        while_it_thinks = await shown()
        may_speak.set()
    assert not while_it_thinks


async def test_a_choice_that_is_no_longer_offered_is_not_sent():
    settings = Settings(openai={"model": "small", "models": ["small"]})
    async with open_models(settings, ScriptedModel("unused")) as lineup:
        assert lineup.choices[0].addressed(ModelRequest("", [], [], print, "withdrawn")).model is None


async def test_what_is_too_long_for_a_fallback_waits_for_the_first_model():
    too_long = failure("prompt is too long", 400)
    step = lineup_of(ScriptedModel(DOWN, "first"), ScriptedModel(too_long, too_long, "second"))
    with pytest.raises(ModelError) as caught:
        await step()
    assert (caught.value.retryable, await step()) == (True, "first")


async def test_a_choice_lapses_when_its_command_is_turned_off(start):
    with fake_provider("Here.") as server:
        section = server.section("chat_completions", models=["large"])
        agent = await start(None, **section)
        context = (await agent.send("/model large")).context_id
        await agent.send("/effort max", context_id=context)
        await agent.stop()
        agent = await start(None, **section, agent={"commands": ["status"]})
        await agent.send("Hello", context_id=context)
        status = await agent.send("/status", context_id=context)
    assert [(r.body["model"], r.body.get("reasoning_effort")) for r in server.requests] == [("small", None)]
    assert "Model: small. Effort: default." in status.text
