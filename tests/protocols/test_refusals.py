"""What a screen refuses comes back as each protocol's own error."""

import httpx
import openai
import pytest
from mcp.types import ElicitResult

from tests.protocols.test_openai import Chat
from tests.screens.guard import inbound
from tests.support.a2a import Puppet
from tests.support.ag_ui import Thread
from tests.support.mcp_client import Person, ask, connected
from tests.support.shop import PROTOCOLS

REASON = "We do not discuss that."


@pytest.fixture
async def agent(start):
    return await start(Puppet(), plugins=[inbound], server={"protocols": PROTOCOLS})


async def test_a_refused_message(agent):
    chat, thread = Chat(agent), Thread(agent.url, "alice")
    async with chat.client, connected(agent.url, "alice") as client:
        with pytest.raises(openai.BadRequestError, match=REASON) as caught:
            await chat.say("forbidden")
        result = await ask(client, "forbidden", agent="desk")
    await thread.say("forbidden")

    assert caught.value.code == "content_policy_violation"
    assert (result["is_error"], result["text"]) == (True, REASON)
    assert (thread.events[-1]["code"], thread.events[-1]["message"]) == ("REFUSED", REASON)


async def test_a_refused_form_leaves_the_question_open(agent):
    thread = Thread(agent.url, "alice")
    await thread.say("ask")
    with pytest.raises(httpx.HTTPStatusError) as caught:
        await thread.resume(thread.interrupt, {"text": "forbidden"})
    assert caught.value.response.json()["error"]["message"] == REASON
    assert await thread.resume(thread.interrupt, {"text": "blue"}) == "got blue"

    for mode in ("auto", "2026-07-28"):
        person = Person(*(ElicitResult(action="accept", content={"text": t}) for t in ("forbidden", "red")))
        async with connected(agent.url, "alice", person, mode) as client:
            refused = await ask(client, "ask", agent="desk")
            assert "got" not in refused["text"]
            assert (await ask(client, "Well?", refused, agent="desk"))["text"] == "got red"
