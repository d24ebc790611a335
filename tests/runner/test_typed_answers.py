"""`[agent] output`: an answer is validated, and is a data part."""

import json
from datetime import date

import pytest
from pydantic import BaseModel, Field, field_validator

from tests.support.a2a import DIALECTS, calling, http_client, rest_of
from tests.support.models import relay
from tiny_harness import ConfigError, Reply, wire
from tiny_harness.testing import ScriptedModel, call

GOOD = '{"pay": true, "amount": 450}'
DATA = {"pay": True, "amount": 450, "due": None}
Amounts = list[int]


class Decision(BaseModel):
    pay: bool
    amount: int = Field(ge=0)
    due: date | None = None

    @field_validator("amount")
    @classmethod
    def _not_thirteen(cls, amount):
        return amount // (amount != 13)


@pytest.fixture
def typed(start):
    def typed(*turns, output=f"{__name__}:Decision", id="desk", **sections):
        typed.model = ScriptedModel(*turns)
        return start(typed.model, id=id, agent={"id": id, "output": str(output)}, **sections)

    return typed


async def test_the_answer_is_a_data_part_in_every_dialect_and_the_card_says_so(typed):
    agent = await typed(f"```json\n{GOOD}\n```")
    for dialect in DIALECTS:
        async with calling(agent, dialect) as caller:
            done = await caller.send("Decide.")
        assert (done.data, json.loads(done.text), done.request) == (DATA, DATA, None)

    request = typed.model.requests[0]
    assert request.output_schema == Decision.model_json_schema()
    assert json.dumps(request.output_schema) in request.instructions
    async with http_client(agent.url) as http:
        card = (await http.get("/.well-known/agent-card.json")).json()
    assert card["defaultOutputModes"] == ["application/json"]


async def test_the_model_is_told_what_was_wrong_and_no_caller_sees_a_wrong_answer(typed):
    wrong = [
        "Sure, pay it!",
        '{"pay": true, "amount": -7, "x": "wrong"}',
        '{"pay": true, "amount": NaN}',
        "[" * 99 + "]" * 99,
    ]
    agent = await typed(*wrong, GOOD)
    async with calling(agent) as caller:
        events = await rest_of(caller.stream("Decide."))

    told = [request.messages[-1].text for request in typed.model.requests[1:]]
    for text, problem in zip(
        told, ["not JSON", "amount: Input should be greater", "not JSON", "nests"], strict=True
    ):
        assert problem in text
    [update] = [event.artifact_update for event in events if event.HasField("artifact_update")]
    assert (wire.to_json(update.artifact.parts[0])["data"], update.last_chunk) == (DATA, True)
    assert not any(text in str(events) for text in ("Sure", "wrong"))


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (['{"pay": true}'], "did not fit [agent] output: amount: Field required"),
        ([call("update_plan", steps=[]), Reply("")], "empty"),
        (['{"pay": true, "amount": 13}'], "could not be validated"),
    ],
)
async def test_a_task_that_gets_no_valid_answer_fails(typed, turns, cause):
    done = await (await typed(*turns, budget={"max_steps": 3})).send("Decide.")
    assert (done.state, cause in done.text, done.data) == ("FAILED", True, None)


async def test_tools_and_questions_still_work_and_a_parent_gets_the_exact_data(typed, start):
    def price() -> int:
        return 450

    large = json.dumps({"pay": True, "amount": 2**60, "due": "2030-01-31"})
    question = call("ask_participant", question="Whose car?")
    await typed(["Let me see.", call("price")], question, large, id="inner", tools=[price])
    front = await start(relay("inner"), agents=[{"id": "inner"}])

    assert (await front.send("Mine.", task_id=(await front.send("Decide.")).id)).text == large


async def test_any_type_that_pydantic_reads_will_do(typed):
    assert (await (await typed("[1, 2]", output=f"{__name__}:Amounts")).send("Count.")).data == [1, 2]


async def test_a_schema_file_will_do_as_people_save_it(typed, tmp_path):
    schema = {
        "type": "object",
        "properties": {"due": {"type": "string", "format": "date"}},
        "required": ["due"],
    }
    (tmp_path / "due.json").write_text(json.dumps(schema, indent=2), encoding="utf-8-sig", newline="\r\n")
    agent = await typed('{"due": "soon"}', '{"due": "2030-01-31"}', output=tmp_path / "due.json")

    assert (await agent.send("When?")).data == {"due": "2030-01-31"}
    assert "due: 'soon' is not a 'date'" in typed.model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ("Decision", "must name a type"),
        ("math:pi", "not a type that JSON can express"),
        ("json:dumps", "is a function"),
        ("tiny_harness:File", "cannot hold"),
        (b'{"name": "a", "schema": {"type": "object"}}', "would allow any answer"),
        (b'{"$ref": "#/$defs/nope"}', "does not have"),
        ("math:missing", "defines no"),
        (None, "cannot be read"),
        (b"{", "not valid JSON"),
        (b"[]", "one JSON object"),
        (b'{"type": "text"}', "not a valid JSON Schema: type"),
        (b'{"$ref": "other.json"}', "never fetched"),
    ],
)
async def test_a_mistake_in_the_setting_is_a_configuration_error(typed, tmp_path, output, problem):
    if isinstance(output, bytes):
        (tmp_path / "schema.json").write_bytes(output)
    with pytest.raises(ConfigError, match=problem):
        await typed(GOOD, output=output if isinstance(output, str) else tmp_path / "schema.json")


async def test_a_schema_file_takes_cents_and_checks_times(typed, tmp_path):
    properties = {"amount": {"$ref": "#/$defs/money"}, "at": {"format": "date-time"}}
    (tmp_path / "s.json").write_text(
        json.dumps({"properties": properties, "$defs": {"money": {"multipleOf": 0.01}}})
    )
    good = {"amount": 19.99, "at": "2030-01-31T09:00:00Z"}
    answers = [good | {"amount": 0.001}, good | {"at": "next tuesday"}, good]
    agent = await typed(*map(json.dumps, answers), output=tmp_path / "s.json")

    assert ((await agent.send("How much?")).data, len(typed.model.requests)) == (good, 3)
