"""Files and typed answers, in each protocol that has them."""

import base64
import os
import re

import httpx
import pytest
from pydantic import BaseModel

from tests.protocols.test_openai import Chat, image, user
from tests.support.ag_ui import Thread
from tests.support.mcp_client import ask, connected
from tests.support.shop import PROTOCOLS
from tiny_harness import File
from tiny_harness.testing import ScriptedModel, call

CHART = b"\x89PNG a chart"


class Decision(BaseModel):
    pay: bool


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize("size", [100, 1_500_000], ids=["small", "lifted"])
async def test_a_photo_reaches_the_tool_and_its_conversation_goes_on(start, size):
    photos, seen = [os.urandom(size), os.urandom(size)], []

    def inspect(photo: File) -> str:
        seen.append(photo.data)
        return "dented"

    def model(request):
        last = request.messages[-1]
        if last.kind == "user" and last.files:
            return call("inspect", photo=last.files[0].name)
        return f"{len(request.messages)} messages"

    agent = await start(
        ScriptedModel(model), [inspect], agent={"accepts": ["image/*"]}, server={"protocols": PROTOCOLS}
    )
    # The same words with another photo are no retry.
    for photo in photos:
        chat = Chat(agent, who="alice", headers={"X-Stainless-Retry-Count": "1"})
        await chat.say([{"type": "text", "text": "Look."}, image(f"data:image/png;base64,{encoded(photo)}")])
        assert await chat.say("And?") == await chat.again() == "5 messages"
        await chat.client.close()
    thread = Thread(agent.url, "bob")
    source = {"type": "data", "value": encoded(photos[0]), "mimeType": "image/png"}
    await thread.say([{"type": "image", "source": source, "metadata": {"filename": "dent.png"}}])

    assert "dent.png" in thread.of_type("TOOL_CALL_ARGS")[0]["delta"]
    assert await thread.say("And?") == "5 messages"
    assert seen == [*photos, photos[0]]


async def test_returned_files_are_links_and_mcp_gets_the_pictures(start):
    def draw() -> list[File]:
        return [File("chart.png", CHART), File("a](b.csv", b"1,2")]

    model = ScriptedModel(lambda request: "Here." if request.messages[1:] else call("draw"))
    agent = await start(model, [draw], server={"protocols": PROTOCOLS})
    chat = Chat(agent, who="alice", stream=True)
    async with chat.client, connected(agent.url, "alice") as client, httpx.AsyncClient() as http:
        result = await ask(client, "Draw.", agent="desk")
        said, _, listed = (await chat.say("Draw.")).partition("\n\n")
        for text in (listed, await Thread(agent.url, "alice").say("Draw."), result["files"]):
            urls = re.fullmatch(r"!\[chart.png]\((\S+)\)\n\n\[a\\]\(b.csv]\((\S+)\)", text).groups()
            files = [await http.get(url, headers={"X-Participant-Id": "alice"}) for url in urls]
            assert [file.content for file in files] == [CHART, b"1,2"]

    assert said == "Here."
    assert [each.data for each in result["content"] if each.type == "image"] == [encoded(CHART)]


async def test_a_typed_answer_is_only_its_json(start, tmp_path):
    def check() -> str:
        return "fine"

    (tmp_path / "decision.json").write_text('{"type": "object", "required": ["pay"]}')
    model = ScriptedModel(lambda r: '{"pay": true}' if r.messages[1:] else ["One moment.", call("check")])
    agent = await start(
        model, [check], agent={"output": str(tmp_path / "decision.json")}, server={"protocols": PROTOCOLS}
    )
    chat, thread = Chat(agent, stream=True), Thread(agent.url, "alice")
    async with chat.client, connected(agent.url, "alice") as client:
        parsed = await chat.client.chat.completions.parse(
            model="desk", messages=[user("Pay?")], response_format=Decision
        )
        assert parsed.choices[0].message.parsed == Decision(pay=True)
        assert Decision.model_validate_json(await chat.say("Pay?")) == Decision(pay=True)
        assert (await ask(client, "Pay?", agent="desk"))["data"] == {"pay": True}
    await thread.say("Pay?")
    assert thread.events[-1]["result"] == {"pay": True}
