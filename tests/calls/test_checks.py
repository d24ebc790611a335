"""`[tools.verify]`: an unknown outcome is checked at its destination before the model hears of it."""

import asyncio
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

import anyio
import psutil
import pytest

from tests.support.clock import skip_timeouts
from tests.support.models import calls_then_reports
from tests.support.operations import audit_entries
from tests.support.postgres import new_database
from tests.support.process import is_alive
from tests.support.waiting import eventually, reaches
from tiny_harness import ConfigError, OutcomeUnknown, Participant, Plugin, ToolUse
from tiny_harness.calls import check
from tiny_harness.store.store import open_store
from tiny_harness.testing import ScriptedModel, call

VERIFY = {"verify": {"refund": "the_bank:find"}}
SLOW_SERVER = """
import os, sys, time
from mcp.server import MCPServer

server = MCPServer("bank", log_level="WARNING")

@server.tool()
def refund(amount: int) -> str:
    with open(sys.argv[1], "a") as tries:
        tries.write(f"{os.getpid()}\\n")
    if len(open(sys.argv[1]).readlines()) == 1:
        time.sleep(600)
    return "refunded"

server.run()
"""


class Bank:
    """Each try of a refund does the next thing in `script`, and those after it simply pay."""

    def __init__(self):
        self.script, self.tries, self.paid, self.checks = [], [], [], []

    async def refund(self, amount: int, use: ToolUse) -> str:
        self.tries.append(use.idempotency_key)
        step = self.script.pop(0) if self.script else "pay"
        if "pay" in step:
            self.paid.append((amount, use.idempotency_key))
        if "hang" in step:
            await anyio.sleep_forever()
        if "lose" in step:
            raise TimeoutError
        return "refunded"

    def find(self, use):
        self.checks.append(use)
        return {"found": 1} if any(key == use.idempotency_key for _, key in self.paid) else None


@pytest.fixture
def bank(monkeypatch):
    bank, module = Bank(), ModuleType("the_bank")
    module.find = lambda use: bank.find(use)
    monkeypatch.setitem(sys.modules, "the_bank", module)
    monkeypatch.setattr(check, "DYING_SECONDS", 0.2)
    return bank


@pytest.fixture
def desk(start, bank):
    def desk(*script, model=None, tools=(), refund=None, **sections):
        bank.script += script
        model = model or calls_then_reports(call("refund", amount=5))
        return start(model, VERIFY | dict(tools), functions=[refund or bank.refund], **sections)

    return desk


def outcomes(task):
    return [made["outcome"] for made in task.details["tool_calls"]]


async def settlements(agent):
    entries = await audit_entries(agent.harness.settings)
    return [(entry.happened, entry.via, entry.arguments) for entry in entries if entry.event == "settled"]


async def test_a_call_that_happened_gets_the_checks_result(desk, bank):
    agent = await desk("pay and lose")
    done = await agent.send("Refund.")

    assert (done.text, outcomes(done), len(bank.tries)) == ('{"found":1}', ["ok"], 1)
    assert await settlements(agent) == [(True, "check", {"amount": 5})]


async def test_a_call_that_did_not_happen_is_made_again_with_its_key_and_its_approval(desk, bank):
    rule = {"tool": "refund", "by": ["sam"], "editable": ["amount"]}
    agent = await desk("lose", "lose", tools={"approval": [rule]})
    task = await agent.send("Refund.")
    [request] = await agent.approvals(participant="sam")
    await agent.decide(request["id"], True, participant="sam", arguments={"amount": 3})

    assert outcomes(await reaches(agent, task.id, "COMPLETED")) == ["ok"]
    assert (bank.tries, bank.paid) == ([bank.tries[0]] * 3, [(3, bank.tries[0])])
    assert await settlements(agent) == [(False, "check", {"amount": 3})] * 2


async def test_the_check_gets_the_call_as_the_tool_did(desk, bank):
    seen = []

    def refund(amount: int, customer: str, use: ToolUse) -> None:
        seen.append(use)
        raise OutcomeUnknown("Silence.")

    bank.find = lambda use: seen.append(use) or "paid"
    agent = await desk(refund=refund, tools={"bind": {"customer": "user.id"}})
    await agent.send("Refund.", participant=Participant("alice", roles=["customer"]))

    assert seen[0] == seen[1]
    assert seen[1].arguments == {"amount": 5, "customer": "alice"}


async def test_a_call_that_never_happens_ends_as_an_error_that_may_be_repeated(desk, bank):
    model = ScriptedModel(call("refund", amount=5), call("refund", amount=5), "Done.")
    agent = await desk("lose", "lose", model=model, retries={"default": {"maximum_attempts": 2}})

    assert (outcomes(await agent.send("Refund.")), len(bank.paid)) == (["error", "ok"], 1)
    assert "did not take effect, in 2 attempts" in model.requests[1].messages[-1].text


async def test_a_check_that_fails_is_tried_again_and_the_call_is_not(desk, bank):
    answers = [OSError(), SystemExit(), asyncio.CancelledError(), "paid"]

    async def find(use):
        if isinstance(answer := answers.pop(0), BaseException):
            raise answer
        return answer

    bank.find = find
    assert (await (await desk("pay and lose")).send("Refund.")).text == "paid"
    assert len(bank.tries) == 1


@pytest.mark.parametrize("answer", [ZeroDivisionError, False, [], "", 0], ids=repr)
async def test_when_the_check_cannot_tell_the_outcome_stays_unknown(desk, bank, answer):
    bank.find = lambda use: 1 / 0 if answer is ZeroDivisionError else answer
    model = ScriptedModel(call("refund", amount=5))
    agent = await desk("lose", model=model, retries={"default": {"maximum_attempts": 2}})
    asked = await agent.send("Refund.")

    assert (asked.state, outcomes(asked), len(bank.tries)) == ("INPUT_REQUIRED", ["unknown"], 1)
    assert await settlements(agent) == []


async def test_a_success_or_a_plain_error_is_not_checked(desk, bank):
    def refund(amount: int) -> str:
        return str(1 / amount)

    model = ScriptedModel([call("refund", amount=1), call("refund", amount=0)], "Done.")
    assert outcomes(await (await desk(model=model, refund=refund)).send("Refund.")) == ["ok", "error"]
    assert bank.checks == []


async def test_the_checks_result_passes_the_hooks_and_is_untrusted(start, bank):
    bank.script = ["pay and lose"]
    model, plugin = ScriptedModel(call("refund", amount=5), "Done."), Plugin("p", after_tool=lambda *_: "x")
    await (await start(model, VERIFY, [plugin], functions=[bank.refund])).send("Refund.")

    assert model.requests[1].messages[-1].text.splitlines()[1:-1] == ["x"]


async def test_no_check_runs_while_the_tools_thread_does(desk, bank, monkeypatch):
    go_on, waits = threading.Event(), []

    async def has_stopped(tool, use):
        waits.append("began")
        stopped = await check.has_stopped(tool, use)
        waits.append("ended")
        return stopped

    monkeypatch.setattr("tiny_harness.calls.tool.has_stopped", has_stopped)

    def refund(amount: int, use: ToolUse) -> None:
        bank.tries.append(use.idempotency_key)
        go_on.wait(30)
        bank.paid.append((amount, use.idempotency_key))

    agent = await desk(refund=refund, tools={"timeout": 0.2})
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: bank.tries and waits)  # The call has timed out.
    await anyio.sleep(0.2)
    assert (waits, bank.checks) == (["began"], [])
    go_on.set()

    assert outcomes(await reaches(agent, task.id, "COMPLETED")) == ["ok"]
    assert (len(bank.tries), len(bank.paid)) == (1, 1)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_a_stopped_agent_counts_as_alive_until_its_threads_have_ended(
    desk, bank, database, monkeypatch
):
    go_on, store = threading.Event(), {}
    if database == "postgres":
        monkeypatch.setenv("STORE_URL", new_database())
        store = {"url_env": "STORE_URL"}

    def refund(amount: int) -> None:
        bank.tries.append(amount)
        go_on.wait(60)

    agent = await desk(refund=refund, server={"stop_timeout": 0.1}, store=store)
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: bank.tries)
    await agent.stop()

    async with open_store(agent.harness.settings) as elsewhere:
        maker = (await elsewhere.get(task.id)).calls[0].maker

        async def is_gone():
            return not await elsewhere.owners.is_alive(maker)

        assert not await is_gone()
        go_on.set()
        await eventually(is_gone)


async def test_a_thread_that_never_ends_leaves_the_outcome_unknown(desk, bank, monkeypatch):
    monkeypatch.setattr(check, "STOPPING_SECONDS", 0.3)
    go_on = threading.Event()

    def refund(amount: int) -> None:
        go_on.wait(30)

    done = await (await desk(refund=refund, tools={"timeout": 0.2})).send("Refund.")
    go_on.set()
    assert (outcomes(done), bank.checks) == (["unknown"], [])


async def test_an_mcp_server_that_ignores_a_time_out_is_stopped_before_the_check(start, bank, tmp_path):
    def find(use):
        first = int(Path(tries).read_text().split()[0])
        bank.checks.append(psutil.pid_exists(first) and is_alive(psutil.Process(first)))

    bank.find, tries = find, str(tmp_path / "tries")
    mcp = {"bank": {"command": "python", "args": ["-c", SLOW_SERVER, tries], "timeout": 20}}
    tools = {"verify": {"bank": {"refund": "the_bank:find"}}}
    agent = await start(calls_then_reports(call("refund", amount=5)), tools, mcp=mcp)
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: Path(tries).exists() and Path(tries).read_text())
    skip_timeouts(20)

    assert ((await reaches(agent, task.id, "COMPLETED")).text, bank.checks) == ("refunded", [False])


@pytest.mark.parametrize(("first", "tries"), [("hang", 2), ("pay and hang", 1)])
async def test_a_call_that_a_stop_cut_off_is_checked_at_the_next_start(desk, bank, first, tries):
    agent = await desk(first, server={"stop_timeout": 0.1})
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: bank.tries)
    await agent.stop()

    assert outcomes(await reaches(await desk(), task.id, "COMPLETED")) == ["ok"]
    assert (len(bank.tries), len(bank.paid)) == (tries, 1)


async def test_a_check_that_a_stop_cut_off_is_made_again(desk, bank):
    began = time.time()

    def unsure(use):
        bank.checks.append(began)
        raise OSError

    bank.find, retries = unsure, {"default": {"maximum_attempts": 1000, "maximum_interval": 0.2}}
    agent = await desk("pay and lose", retries=retries)
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: bank.checks)
    await agent.stop()
    del bank.find

    assert (await reaches(await desk(retries=retries), task.id, "COMPLETED")).text == '{"found":1}'
    assert len(bank.tries) == 1


@pytest.mark.parametrize(("first", "happened"), [("hang", False), ("pay and hang", True)])
async def test_a_call_whose_task_is_canceled_is_checked_and_not_made_again(desk, bank, first, happened):
    agent = await desk(first)
    task = await agent.send("Refund.", wait=False)
    await eventually(lambda: bank.tries)
    await agent.cancel(task.id)

    assert await eventually(lambda: settlements(agent)) == [(happened, "check", {"amount": 5})]
    assert len(bank.tries) == 1


async def test_an_idempotent_call_is_checked_once_its_attempts_are_spent(desk, bank):
    retries = {"default": {"maximum_attempts": 2}}
    agent = await desk("lose", "pay and lose", tools={"idempotent": ["refund"]}, retries=retries)

    assert ((await agent.send("Refund.")).text, len(bank.checks)) == ('{"found":1}', 1)


@pytest.mark.parametrize(
    ("verify", "problem"),
    [
        ({"refnud": "the_bank:find"}, "refnud"),
        ({"refund": "the_bank:missing"}, "missing"),
        ({"ref*": "builtins:repr", "refund": "the_bank:find"}, "both match refund"),
        ({"refund": "math:pi"}, "not a function"),
    ],
)
async def test_a_mistake_in_the_table_is_a_configuration_error(desk, verify, problem):
    with pytest.raises(ConfigError, match=rf"\[tools.verify\].*{problem}"):
        await desk(tools={"verify": verify})
