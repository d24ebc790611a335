"""The other protocols pass the same screens."""

import openai
import pytest

from tests.protocols.test_openai import Chat
from tests.screens.guard import inbound, outbound
from tests.screens.test_messages import CARD, has_card
from tests.support.a2a import Puppet
from tests.support.ag_ui import Thread
from tiny_harness.testing import ScriptedModel, call


async def test_a_chat_clients_messages_and_replies_are_screened(start):
    agent = await start(Puppet(), plugins=[inbound], server={"protocols": ["openai"]})
    assert await Chat(agent).say(f"Use {CARD}.") == "Use [card]."
    chat = Chat(agent)
    with pytest.raises(openai.APIStatusError, match="We do not discuss that"):
        await chat.say("The forbidden thing.")
    assert await chat.say("Sorry.") == "Sorry."  # The history still has the refused message.

    chat = Chat(agent)
    await chat.say("ask")
    with pytest.raises(openai.BadRequestError, match="We do not discuss that"):
        await chat.say("forbidden")
    assert await chat.say(CARD) == "got [card]"


async def test_ag_ui_shows_calls_screened_and_screens_a_form(start):
    def look_up(card: str) -> dict:
        return {"note": f"Found\n{card}"}

    model = ScriptedModel(call("look_up", card=CARD), call("ask_participant", question="Which?"), "Done.")
    agent = await start(model, [look_up], plugins=[inbound, outbound], server={"protocols": ["ag-ui"]})
    thread = Thread(agent.url, "alice")
    await thread.say("Go.")
    assert thread.of_type("TOOL_CALL_ARGS")[0]["delta"] == '{"card": "[card]"}'
    assert not has_card(str(thread.events))
    await thread.resume(thread.interrupt, {"text": f"This:\n{CARD}"})
    assert model.requests[-1].messages[-1].text == "This:\n[card]"
