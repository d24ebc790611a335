"""What the model reads of a conversation, and what its user can read back."""

import anyio
import pytest

from tests.support.bank import bank
from tests.support.models import calls_then_reports
from tests.support.waiting import eventually, reaches
from tiny_harness import Reply, from_untrusted
from tiny_harness.testing import ScriptedModel, call

SMALL_WINDOW = {"model": "m", "base_url": "http://127.0.0.1:1", "context_window_tokens": 4000}


def history(task):
    return [message.parts[0].text for message in task.task.history]


def prompt(request):
    return "\n".join(message.text for message in request.messages)


async def test_a_refund_that_is_approved_after_a_compaction_is_known_as_paid(start):
    (refund, paid), summarised = bank(), []

    def turn(request):
        if not request.tools:
            summarised.append(prompt(request))
            return "They chatted."
        return call("refund", amount=5) if request.messages[-1].text == "Refund." else "Fine."

    model = ScriptedModel(turn)
    agent = await start(model, {"approve": ["refund"]}, functions=[refund], openai=SMALL_WINDOW)
    parked = await agent.send("Refund.")
    for _ in range(8):
        await agent.send("word " * 500, context_id=parked.context_id)
    await agent.send("yes", task_id=parked.id)

    for _ in range(2):
        await agent.send("Was I paid?", context_id=parked.context_id)
        results = [from_untrusted(m.text) for m in model.requests[-1].messages if m.kind == "result"]
        assert (results, len(paid)) == (["refunded"], 1)
        assert "They chatted." in prompt(model.requests[-1])
    assert not any("No result yet" in page for page in summarised)


async def test_an_answer_stays_in_the_history_when_a_second_message_arrives_as_it_streams(start):
    arrived = anyio.Event()

    async def first(request):
        request.emit("The first ")
        await arrived.wait()
        return Reply("The first answer.")

    model = ScriptedModel(first, "The second answer.")
    agent = await start(model)
    task = await agent.send("One.", wait=False)
    await eventually(lambda: model.requests)
    await agent.send("Two.", task_id=task.id, wait=False)
    arrived.set()

    done = await reaches(agent, task.id, "COMPLETED")
    assert history(done) == ["One.", "Two.", "The first answer.", "The second answer."]


async def test_what_the_model_says_before_it_asks_or_calls_stays_in_the_history(start):
    refund, _ = bank()
    model = ScriptedModel(
        ["Fees apply abroad.", call("ask_participant", question="Where?")],
        ["I am refunding it.", call("refund", amount=5)],
        "Done.",
    )
    agent = await start(model, [refund])

    done = await agent.send("Home.", task_id=(await agent.send("Refund.")).id)

    assert history(done) == [
        "Refund.",
        "Fees apply abroad.",
        "Where?",
        "Home.",
        "I am refunding it.",
        "Done.",
    ]


@pytest.mark.long
async def test_each_of_64_parallel_children_reads_the_earlier_turns_and_its_own(start):
    def echo(request):
        return " ".join(message.text for message in request.messages if message.kind == "user")

    await start(ScriptedModel(echo), id="b")
    together = [call("ask_b", request=f"r{number}") for number in range(64)]
    reports = calls_then_reports(*together)
    model = ScriptedModel(
        call("ask_b", request="before"), "Asked.", reports, reports, call("ask_b", request="after"), reports
    )
    agent = await start(model, agents=[{"id": "b"}])

    first = await agent.send("One.")
    many = await agent.send("Many.", context_id=first.context_id)
    last = await agent.send("One more.", context_id=first.context_id)

    assert many.text.split(" | ") == [f"before r{number}" for number in range(64)]
    assert len(last.text.split()) == 66


async def test_parallel_children_do_not_read_each_other_after_compacting_either(start):
    async def echo(request):
        asked = " ".join(message.text for message in request.messages if message.kind == "user")
        if not request.tools:
            return Reply("In short.")
        return Reply("y" * 12000 if asked == "before" else asked.split("In short. ")[1])

    await start(echo, id="b", context={"compaction_fraction": 0.02})
    reports = calls_then_reports(*(call("ask_b", request=f"r{number}") for number in range(8)))
    model = ScriptedModel(call("ask_b", request="before"), "Asked.", reports, reports)
    agent = await start(model, agents=[{"id": "b"}])

    first = await agent.send("One.")
    many = await agent.send("Many.", context_id=first.context_id)

    assert many.text.split(" | ") == [f"r{number}" for number in range(8)]


async def test_a_message_that_the_model_refused_leaves_the_prompt_but_its_effects_do_not(start):
    refund, _ = bank()
    model = ScriptedModel("Hello.", call("refund", amount=5), Reply("No.", stop="refused"), "Fine.")
    agent = await start(model, [refund])
    first = await agent.send("Hi.")

    refused = await agent.send("Something forbidden.", context_id=first.context_id)
    later = await agent.send("Something else.", context_id=first.context_id)

    assert (refused.state, later.text) == ("FAILED", "Fine.")
    seen = prompt(model.requests[-1])
    assert "forbidden" not in seen
    assert all(text in seen for text in ("Hello.", 'refund({"amount": 5}): ok', "Something else."))
