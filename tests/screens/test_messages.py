"""`on_message` sees all that a person sends, before any of it is stored."""

import json

import anyio
import pytest
from a2a import types as a2a
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError

from tests.screens.guard import inbound
from tests.support.a2a import DIALECTS, Puppet, calling
from tests.support.bank import bank
from tests.support.models import calls_then_reports, relay
from tests.support.operations import show_task
from tests.support.waiting import eventually, reaches
from tiny_harness import ConfigError, HarnessError, Participant, Plugin, wire
from tiny_harness.testing import call

CARD = "4242 4242 4242 4242"
UNCHECKED = "The message could not be checked, so it was not let through."


async def kept_of(agent, task):
    return json.dumps(await show_task(agent.harness.settings, task.id))


def has_card(text):
    return "4242 4242" in text or "42424242" in text


async def test_text_data_and_metadata_are_screened_in_every_dialect(start):
    agent = await start(Puppet(), plugins=[inbound])
    data = {"note": f"paid\n{CARD}", "number": 4242424242424242, CARD: [True, None, 1.5]}
    parts = [a2a.Part(text=f"Use {CARD}.", metadata={"card": CARD}), wire.data_part(data)]
    for dialect in DIALECTS:
        async with calling(agent, dialect) as caller:
            task = await caller.send(*parts, metadata={"cards": [CARD]})
        text, read = task.text.split("\n")
        assert text == "Use [card]." and task.details["goal"] == task.text
        assert json.loads(read) == {"note": "paid\n[card]", "number": "[card]", "[card]": [True, None, 1.5]}
        assert wire.to_json(task.task.history[0].metadata) == {"cards": ["[card]"]}
        assert not has_card(await kept_of(agent, task))


async def test_screens_run_in_order_and_know_the_user_but_not_our_own_metadata(start):
    seen = []

    async def look(said):
        seen.append((said.text, said.user.id, said.kind))

    plugins = [Plugin("a", on_message=lambda said: said.text.upper()), Plugin("b", on_message=look)]
    await start(Puppet(), plugins=plugins, id="inner", server={"trusted_agents": ["desk"]})
    desk = await start(relay("inner"), agents=[{"id": "inner"}])
    assert (await desk.send("Hi.")).text == "PLEASE HELP."
    assert seen == [("PLEASE HELP.", "alice", "text")]


async def test_a_refused_message_rejects_its_task_and_leaves_nothing_in_the_conversation(start):
    agent = await start(Puppet(), plugins=[inbound], server={"details_for": []})
    task = await agent.send("The forbidden thing.")
    assert (task.state, task.text) == ("REJECTED", "We do not discuss that.")
    assert "forbidden" not in await kept_of(agent, task)
    assert (await agent.send("Hello.", context_id=task.context_id)).text == "Hello."


async def test_a_screen_that_fails_lets_nothing_through_and_its_error_is_not_logged(start, caplog):
    async def screen(said):
        if said.text == "hang":
            await anyio.sleep_forever()
        return {"false": False, "half": "\ud83d", "all": " "}.get(said.text, inbound.on_message(said))

    agent = await start(Puppet(), {"timeout": 1}, plugins=[Plugin("odd", on_message=screen)])
    for content, reason in [
        *((text, UNCHECKED) for text in (f"crash {CARD}", "false", "half", "hang")),
        ("all", "Nothing is left of the message after its check."),
        ({"many": [0] * 10_000}, "The message has over 10,000 keys and values, which is too many to check."),
    ]:
        task = await agent.send(content)
        assert (task.state, task.text) == ("REJECTED", reason)
    assert "plugin odd raised ValueError at" in caplog.text and not has_card(caplog.text)


async def test_a_reply_is_screened_and_a_refused_one_changes_nothing(start):
    agent = await start(Puppet(), plugins=[inbound])
    for shape in (lambda _, text: text, lambda asked, text: asked.request | {"text": text}):
        asked = await agent.send("ask")
        with pytest.raises(TaskNotFoundError):
            await agent.send("forbidden", task_id=asked.id, participant="bob")
        with pytest.raises(InvalidParamsError, match="We do not discuss that"):
            await agent.send(shape(asked, "forbidden"), task_id=asked.id)
        assert (await agent.get(asked.id)).task == asked.task
        assert (await agent.send(shape(asked, CARD), task_id=asked.id)).text == "got [card]"
        assert not has_card(await kept_of(agent, asked))


async def test_a_screen_neither_makes_a_yes_nor_spoils_one(start):
    refund, paid = bank()
    letters = Plugin("letters", on_message=lambda said: "".join(filter(str.isalpha, said.text)))
    model = calls_then_reports(call("refund", amount=900))
    agent = await start(model, {"approve": ["refund"]}, functions=[refund], plugins=[letters])
    asked = await agent.send("Pay.")
    assert ((await agent.send("yes, 600", task_id=asked.id)).state, paid) == ("INPUT_REQUIRED", [])
    assert (await agent.send(asked.request | {"approved": True}, task_id=asked.id)).text == "refunded"


async def test_a_decisions_reason_is_screened_and_an_edit_is_never_rewritten(start):
    def pay(note: str) -> str:
        return note

    sam, rule = Participant("sam"), {"tool": "pay", "by": ["sam"], "editable": ["note"]}
    model = calls_then_reports(call("pay", note="rent"))
    agent = await start(model, {"approval": [rule]}, functions=[pay], plugins=[inbound])
    parked = await agent.send("Pay.")
    [request] = await eventually(lambda: agent.approvals(participant=sam))
    for decision in ({"text": "forbidden"}, {"arguments": {"note": CARD}}):
        with pytest.raises(HarnessError, match=r"400.*Nothing was decided"):
            await agent.decide(request["id"], True, participant=sam, **decision)
    await agent.decide(request["id"], False, participant=sam, text=f"Not {CARD}.")
    assert (await reaches(agent, parked.id, "COMPLETED")).text.endswith("Not [card].")
    assert not has_card(await kept_of(agent, parked))


async def test_a_screen_that_cannot_be_called_stops_the_start(start):
    with pytest.raises(ConfigError, match="on_message of the plugin odd must take one argument"):
        await start(Puppet(), plugins=[Plugin("odd", on_message=lambda: None)])
