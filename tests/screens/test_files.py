"""The names of files and typed answers pass the screens too."""

import json

from a2a import types as a2a
from pydantic import BaseModel

from tests.screens.guard import inbound, outbound
from tests.screens.test_messages import CARD, has_card, kept_of
from tests.support.a2a import calling
from tiny_harness import File, wire
from tiny_harness.testing import ScriptedModel, call


class Receipt(BaseModel):
    note: str
    amount: int


async def test_a_files_name_and_a_link_are_screened_on_the_way_in(start):
    model = ScriptedModel("Thanks.")
    agent = await start(model, plugins=[inbound], agent={"accepts": ["text/csv"]})
    upload = a2a.Part(raw=b"a,b", filename=f"{CARD}.csv")
    link = a2a.Part(url="http://127.0.0.1:1/4242424242424242/a.csv")
    async with calling(agent) as caller:
        task = await caller.send(upload, link)
        assert (await caller.send(a2a.Part(raw=b"a", filename="forbidden.csv"))).state == "REJECTED"
    file, linked = model.requests[0].messages[-1].files
    assert (file.name, file.data, linked.url) == ("[card].csv", b"a,b", "http://127.0.0.1:1/[card]/a.csv")
    assert not has_card(str(task) + await kept_of(agent, task))


async def test_an_artifacts_name_is_screened(start):
    def export() -> list[File]:
        return [File(f"{CARD}.csv", b"a"), File("forbidden.csv", b"b")]

    task = await (await start(ScriptedModel(call("export"), "Here."), [export], plugins=[outbound])).send(
        "Go."
    )
    assert [each.parts[0].filename for each in task.task.artifacts[1:]] == ["[card].csv", "[withheld]"]
    assert not has_card(str(task))


async def test_a_typed_answer_is_screened_by_its_values_and_then_validated(start):
    model = ScriptedModel(
        '{"note": "", "amount": 4242424242424242}',
        "```json\n" + json.dumps({"note": f"Paid with\n{CARD}", "amount": 5}) + "\n```",
    )
    agent = await start(model, plugins=[outbound], agent={"output": f"{__name__}:Receipt"})
    task = await agent.send("Go.")
    assert wire.to_json(task.task.artifacts[0].parts[0])["data"] == {"note": "Paid with\n[card]", "amount": 5}
    assert not has_card(await kept_of(agent, task))
