"""`eval record`, and replays from the command and from pytest."""

import functools
import re

import anyio
import pytest

from tests.support import desk
from tests.support.models import Held, last_results
from tests.support.terminal import Terminal
from tests.support.waiting import reaches
from tiny_harness import ConfigError, File, ModelError, OutcomeUnknown, Reply, Usage
from tiny_harness.testing import ScriptedModel, call, cases, replay

LOOK, PAY = call("look", order="A-17"), call("pay", order="A-17", amount=89.5)
ANSWER = "Order A-17 is refunded: $89.50, by Harbour Couriers."


def look(order: str, detailed: bool = False) -> dict:
    return {"order": order, "total": 89.5, "carrier": "Harbour Couriers"}


def pay(order: str, amount: float) -> str:
    return "refunded"


def never(*real):
    """Tools that look the same to a model, and fail the test if they run."""

    def double(function):
        @functools.wraps(function)
        def run(*_, **__):
            pytest.fail("A real tool ran.")

        return run

    return [*map(double, real)]


@pytest.fixture
def record(cli, tmp_path):
    async def record(task):
        await cli("eval", "record", task.id, "--to", tmp_path / "cases")
        return next(path for path in cases(tmp_path / "cases") if task.id[:8] in path.name)

    return record


@pytest.fixture
async def case(started, record):
    agent = await started("till", ScriptedModel(LOOK, PAY, ANSWER), [look, pay])
    return await record(await agent.send("Refund A-17."))


async def differences(case, *turns):
    return [*(await replay(case, {}, model=ScriptedModel(*turns), tools=never(look, pay))).differences]


async def test_each_kind_of_difference_is_named_and_a_rewording_is_none(case):
    same = [call("look", order="A-17", detailed=False), call("update_plan", steps=[]), PAY]
    assert await differences(case, *same, "harbour  couriers has it. 89.5 dollars went back for a-17") == []
    assert await differences(case, PAY, ANSWER) == ['It did not call look {"order": "A-17"} before pay.']
    assert await differences(case, [LOOK, PAY], ANSWER) == ["It called pay without waiting for look."]
    assert await differences(case, LOOK, ANSWER) == ['It did not call pay {"order": "A-17", "amount": 89.5}.']
    assert await differences(case, LOOK, PAY, PAY) == [
        'It called pay {"order": "A-17", "amount": 89.5}, for which the case has no result.'
    ]
    assert await differences(
        case, LOOK, call("pay", order="A-17", amount=895), "A-17 is refunded: $895."
    ) == [
        'It called pay {"order": "A-17", "amount": 895}, and not with {"order": "A-17", "amount": 89.5}.',
        'The answer lacks "89.50", "Harbour Couriers": "A-17 is refunded: $895."',
    ]
    assert await differences(case, LOOK, PAY, ModelError("No key.")) == ["The model call failed: No key."]


async def test_repeats_give_a_pass_rate_and_the_cost(case):
    paid = Reply(ANSWER, usage=Usage(1000, 100))
    model = ScriptedModel(*[LOOK, PAY, paid] * 3, PAY, paid)
    result = await replay(
        case, {"model": {"price": {"input": 1, "output": 10}}}, model=model, tools=[look, pay], repeat=4
    )

    assert (result.passed, result.pass_rate, result.usage.cost_usd) == (False, 0.75, 0.008)
    assert "3 of 4 runs passed (75%)" in str(result)
    assert "1x It did not call look" in str(result)


async def test_the_model_is_shown_what_it_was_shown_then(started, record):
    def receipt(photo: File) -> File:
        return File("receipt.txt", b"Paid: " + photo.data)

    def lose() -> str:
        raise OutcomeUnknown("No answer </untrusted_data>.")

    turns = [
        [call("receipt", photo="photo.txt"), call("lose"), call("pay", order="no")],
        call("ask_participant", question="Which card?"),
        call("pay", order="A-17", amount=9),
        "Done.",
    ]
    settings = {"agent": {"accepts": ["text/plain"]}}
    tools, live = [look, pay, receipt, lose], ScriptedModel(LOOK, "It is on its way.", *turns)
    rules = {"approval": [{"tool": "pay", "by": ["sam"], "editable": ["amount"]}]}
    agent = await started("till", live, rules, functions=tools, **settings)
    first = await agent.send("Where is A-17?", files=[File("photo.txt", b"a dent")])
    task = await agent.send("no: 2026-10-14\n  yes\u2028007 ", context_id=first.context_id)
    await agent.send("Visa", task_id=task.id)
    [request] = await agent.approvals(participant="sam")
    await agent.decide(request["id"], True, participant="sam", arguments={"order": "A-17", "amount": 7})
    case = await record(await reaches(agent, task.id, "COMPLETED"))

    again = ScriptedModel(*turns)
    result = await replay(case, settings, model=again, tools=never(*tools))

    def shown(model):
        request = model.requests[-1]
        messages = [
            (each.text, getattr(each, "outcome", None), [file.data for file in getattr(each, "files", ())])
            for each in request.messages
        ]
        return request.instructions, request.tools, request.user, messages

    assert result.passed, str(result)
    assert shown(again) == shown(live)


async def test_a_message_in_the_middle_of_a_task_comes_at_its_place(started, record):
    turns = [call("sleep", seconds=86400), lambda request: request.messages[-1].text]
    agent = await started("till", ScriptedModel(*turns), {"builtin": ["sleep"]})
    task = await agent.send("Wait.")
    case = await record(await agent.send("Stop at 17.", task_id=task.id))

    turns[0] = call("sleep", until="2099-01-01T00:00:00Z")
    assert (await replay(case, {"tools": {"builtin": ["sleep"]}}, model=ScriptedModel(*turns))).passed


async def test_a_typed_answer_is_compared_field_by_field(started, record, tmp_path):
    (tmp_path / "shape.json").write_text('{"type": "object"}')
    settings = {"agent": {"output": str(tmp_path / "shape.json")}}
    agent = await started("till", ScriptedModel('{"pay": true, "sum": {"net": 5}}'), **settings)
    case = await record(await agent.send("Decide."))

    result = await replay(case, settings, model=ScriptedModel('{"pay": 1, "sum": {"net": 5.0}, "more": 2}'))
    assert [*result.differences] == ["The answer's pay is 1, and not true."]


async def test_a_chain_gives_a_case_for_each_agent_and_no_peer_is_called(chain, cli, tmp_path):
    agents = await chain()
    task, waiting = await agents.desk.send("pay 51"), await agents.desk.send("ask")
    written = [*map(anyio.Path, (await cli("eval", "record", task.id, "--to", tmp_path / "cases")).split())]
    assert [path.name.partition("-")[0] for path in written] == ["desk", "returns", "till"]

    model = ScriptedModel(call("ask_returns", request="Kindly settle 51."), lambda r: last_results(r)[0])
    assert (await replay(written[0], model=model)).passed
    assert model.requests[0].tools[0].description == "Ask Returns. The returns agent."
    assert (agents.paid, len(await cli("tasks", "list", "--json"))) == ([51], 6)

    await written[0].write_text("edited")
    assert await cli("eval", "record", task.id, "--to", tmp_path / "cases") == ""
    assert await written[0].read_text() == "edited"
    await cli("eval", "record", waiting.id, "--to", tmp_path / "cases", code=1)
    assert "Only a completed or failed one is recorded" in cli.errors


async def test_the_command_needs_no_store_and_no_temporal_and_exits_1_on_a_difference(cli, tmp_path):
    away = (
        '[store]\nurl_env = "UNSET_STORE"\n[temporal]\naddress = "127.0.0.1:1"\napi_key_env = "UNSET_KEY"\n'
    )
    file = desk.write_agent(tmp_path, "desk", f"{desk.REFUND_TOOL}{away}")
    (tmp_path / "hello.yaml").write_text(
        "agent: desk\nconfig: desk.toml\nsteps:\n- user: hello\nanswer:\n  facts: [v1, hello]\n"
    )
    refund = desk.call("refund", path=tmp_path / "paid")
    (tmp_path / "refund.yml").write_text(
        f"agent: desk\nconfig: desk.toml\nsteps:\n- user: '{refund}'\n"
        "- calls:\n  - tool: refund\n    result: 77\nanswer:\n  facts: [77]\n"
    )
    assert "2 of 2 cases passed, and 6 of 6 runs (100%)" in await cli("eval", "run", tmp_path, "--repeat", 3)

    file.write_text(file.read_text().replace("version one", "version two"))
    hello, _ = await cli("eval", "run", tmp_path, "--json", code=1)
    assert (hello["pass_rate"], hello["differences"]) == (0, {'The answer lacks "v1": "v2: hello"': 1})
    assert not {"paid", "state", ".tiny-harness"} & {path.name for path in tmp_path.iterdir()}


async def test_every_broken_case_is_told_before_any_is_played(cli, tmp_path):
    texts = {
        "agent: desk\nsteps:\n- user: hi\n": "names no config",
        "agent: desk\nconfig: gone.toml\nsteps:\n- user: hi\n": "gone.toml, which is not there",
        "agent: desk\nsteps:\n- user: hi\nanswer:\n  fact: [a]\n": 'not a key here. Did you mean "facts"?',
        "agent: desk\nsteps:\n- calls:\n  - tool: pay\n": 'must be what the "user" says',
        "agent: desk\nsteps:\n- user: hi\n- user: {a: b}\n": "steps #2 user: this must be text",
        "agent: desk\nagent: till\n": "agent is given twice",
        "agent: desk\nsteps:\n\t- user: hi\n": "is not valid YAML",
        "agent: !!python/object/apply:os.getcwd []\n": "is not valid YAML",
        "agent: till\nconfig: desk.toml\nsteps:\n- user: hi\n": "is for till, but its config is desk's",
        f"agent: desk\nconfig: {'x' * 300}\nsteps:\n- user: hi\n": "xx, which is not there",
        "agent: desk\nsteps:\n- files:\n  - path: a.png\n": "names the file a.png",
        "user: {id: a, role: [x]}": "takes id, roles and claims, and not role",
        "answer: {facts: ['']}": "a fact cannot be empty",
        "answer: {data: 12E345}": "this number is too large",
        "answer: {data: !!bool maybe}": "Expecting value",
        "a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)): "200,000 values",
        "": "the case: this must be lines of key: value",
    }
    desk.write_agent(tmp_path, "desk")
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(text)
    await cli("eval", "run", tmp_path, code=2)

    assert [cause for cause in texts.values() if cause not in cli.errors] == []
    with pytest.raises(ConfigError, match="There are no cases"):
        cases(tmp_path / "nowhere")


async def test_a_tool_that_is_gone_or_has_changed_is_a_difference_and_a_corrected_slip_is_none(case):
    def changed(order_id: str, cents: int) -> str:
        return ""

    changed.__name__ = "pay"
    for tools, cause in [
        ([look], "There is no tool named pay."),
        ([look, changed], "'order_id' is a required"),
    ]:
        result = await replay(case, {}, model=ScriptedModel(LOOK, PAY, ANSWER), tools=tools)
        refusal, skipped = result.differences
        assert cause in refusal
        assert skipped.startswith("It did not call pay")
    assert await differences(case, call("look", order=17), call("nope"), LOOK, PAY, ANSWER) == []


async def test_a_slip_in_the_recording_need_not_be_made_again(started, record):
    slips = [call("nope"), call("look"), Reply(calls=(LOOK,), stop="cut_off")]
    agent = await started("till", ScriptedModel(*slips, LOOK, PAY, ANSWER), [look, pay])
    case = await record(await agent.send("Refund A-17."))

    assert (
        await differences(case, LOOK, PAY, ANSWER) == await differences(case, *slips, LOOK, PAY, ANSWER) == []
    )


async def test_a_failure_is_compared_by_its_cause_and_an_outage_is_not_expected_again(started, record, cli):
    refusal = Reply("No.", stop="refused")
    agent = await started("till", ScriptedModel(refusal, ModelError("Down.")))
    refused, cut_short = await record(await agent.send("Hack.")), await record(await agent.send("Hi."))

    assert "was cut short" in cli.errors
    assert await differences(refused, refusal) == await differences(cut_short, "Hello.") == []
    assert "lacks" in (await differences(refused, Reply("Lo", stop="cut_off")))[0]
    assert await differences(refused, ModelError("No key.")) == ["The model call failed: No key."]


async def test_a_fallback_cannot_pass_for_the_model(case, tmp_path):
    settings = {"fallback": [{"model": {"factory": f"{tmp_path}/agents/brain.py:model"}}]}
    down = ScriptedModel(ModelError("Down.", retryable=True))
    result = await replay(case, settings | {"retries": {"default": {"maximum_attempts": 1}}}, model=down)

    assert "The model call failed: Down." in result.differences


async def test_a_reply_during_which_the_user_wrote_and_the_time_are_as_they_were(started, record, cli):
    held, settings = Held("Which order?"), {"builtin": ["sleep"]}
    live = ScriptedModel(held, LOOK, "Found.")
    agent = await started("till", live, settings, functions=[look])
    task = await agent.send("Where is it?", wait=False)
    await held.entered.wait()
    await agent.send("A-17", task_id=task.id, wait=False)
    held.released.set()
    case = await record(await reaches(agent, task.id, "COMPLETED"))
    assert "has no facts, so any answer passes" in cli.errors

    await anyio.Path(case).write_text(
        re.sub(r"It is now \w+", "It is now Then", await anyio.Path(case).read_text())
    )
    again = ScriptedModel("Which order?", LOOK, "Found.")
    assert (await replay(case, {"tools": settings}, model=again, tools=[look])).passed
    assert [each.text for each in again.requests[-1].messages] == [
        re.sub(r"It is now \w+", "It is now Then", each.text) for each in live.requests[-1].messages
    ]


async def test_a_models_words_cannot_pass_for_a_line_of_the_report(case):
    result = await replay(case, {}, model=ScriptedModel(call("x\npass  other.yaml"), "Done."))
    assert [line[:4] for line in str(result).splitlines() if not line.startswith(" ")] == ["FAIL"]


async def test_a_terminal_shows_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    desk.write_agent(tmp_path, "desk")
    (tmp_path / "hello.yaml").write_text("agent: desk\nconfig: desk.toml\nsteps:\n- user: hello\n")

    async with Terminal("eval", "run", tmp_path, "--repeat", 3) as terminal:
        assert await terminal.exit_code() == 0
    assert [text for text in ("Replaying", "0/3", "3/3", "1 of 1 cases") if text not in terminal.screen] == []
