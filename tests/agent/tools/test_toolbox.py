import datetime
import threading
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from tests.support.tools import offered, use_tool
from tiny_harness.agent.plugins.plugin import Plugin
from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolDenied, ToolError, ToolUse
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError
from tiny_harness.telemetry.redaction import add_secrets


class Line(BaseModel):
    sku: str
    count: int = 1


def order(
    lines: list[Line],
    due: datetime.date,
    use: ToolUse,
    json: Annotated[Literal["yes", "no"], Field(description="Whether to be formal.")] = "no",
):
    """Place an order."""
    return {"first": lines[0], "weekday": due.weekday(), "json": json, "by": use.participant}


async def refund(amount: int = Field(5, gt=0)):
    return f"refunded {amount}"


async def test_a_function_gets_its_schema_from_its_signature_and_typed_arguments():
    async with open_toolbox(Settings(), [order, refund]) as toolbox:
        spec = toolbox.specs[0]
        assert (spec.name, spec.description) == ("order", "Place an order.")
        assert list(spec.parameters["properties"]) == ["lines", "due", "json"]
        assert spec.parameters["required"] == ["lines", "due"]
        assert spec.parameters["properties"]["json"]["description"] == "Whether to be formal."
        result = await use_tool(toolbox, "order", lines=[{"sku": "é"}], due="2026-10-14")
        assert result == '{"first":{"sku":"é","count":1},"weekday":2,"json":"no","by":"alice"}'
        assert await use_tool(toolbox, "refund") == "refunded 5"
        with pytest.raises(ToolError, match=r"did not run.*due: Input should be a valid date"):
            await use_tool(toolbox, "order", lines=[], due="soon")


async def test_a_function_in_a_file_is_named_in_the_settings(tmp_path):
    source = (
        "from __future__ import annotations\nfrom decimal import Decimal\ndef half(x: Decimal): return x / 2"
    )
    (tmp_path / "sums.py").write_text(source)
    async with open_toolbox(Settings(tools={"python": [f"{tmp_path}/sums.py:half"]})) as toolbox:
        assert await use_tool(toolbox, "half", x="0.3") == '"0.15"'


def variadic(*words: str): ...
def opaque(lock: threading.Event): ...


@pytest.mark.parametrize("function", [variadic, opaque])
async def test_a_function_that_no_schema_can_describe_is_refused_by_name(function):
    with pytest.raises(ConfigError, match=f"{function.__name__} cannot be a tool"):
        async with open_toolbox(Settings(), [function]):
            pass


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError, ToolError), (SystemExit, ToolError), (ToolError, ToolError), (TimeoutError, OutcomeUnknown)],
)
async def test_an_exception_becomes_a_redacted_tool_error(error, kind):
    add_secrets({"a-secret-in-an-error"})

    def fail():
        raise error("refused a-secret-in-an-error")

    async with open_toolbox(Settings(), [fail]) as toolbox:
        with pytest.raises(ToolError, match="refused") as raised:
            await use_tool(toolbox, "fail")
    assert raised.type is kind
    assert "a-secret-in-an-error" not in str(raised.value)


async def test_a_function_that_overruns_is_interrupted():
    release = threading.Event()

    def block():
        release.wait(60)

    async def hang():
        await anyio.sleep_forever()

    async with open_toolbox(Settings(tools={"timeout": 0.05}), [block, hang]) as toolbox:
        for name in ("block", "hang"):
            with pytest.raises(OutcomeUnknown, match=r"within 0\.05 s"):
                await use_tool(toolbox, name)
    release.set()


async def test_one_agents_blocked_tools_leave_threads_for_another():
    release = threading.Event()

    def block():
        assert release.wait(60)

    def unblock():
        release.set()

    async with (
        open_toolbox(Settings(), [block]) as busy,
        open_toolbox(Settings(), [unblock]) as other,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(50):
            tasks.start_soon(use_tool, busy, "block")
        await anyio.wait_all_tasks_blocked()
        await use_tool(other, "unblock")


async def test_rules_match_own_and_qualified_names():
    rules = {"allow": ["till.*"], "approve": ["ref*"], "idempotent": ["till.refund"]}
    async with open_toolbox(Settings(tools=rules), [order], [Plugin("till", tools=[refund])]) as toolbox:
        assert offered(toolbox) == ["refund"]
        assert toolbox.find("order") is None
        assert toolbox.find("refund").rules and toolbox.find("refund").idempotent
    async with open_toolbox(Settings(tools={"allow": []}), [order]) as toolbox:
        assert offered(toolbox) == []


async def test_rules_that_match_no_tool_are_all_reported():
    with pytest.raises(ConfigError) as raised:
        async with open_toolbox(Settings(tools={"allow": ["ordr"], "approve": ["zzz"]}), [order, refund]):
            pass
    allow, approve = raised.value.problems
    assert allow.endswith('[tools] allow has "ordr", which matches no tool. Did you mean "order"?')
    assert approve.endswith("It can name: order, refund.")


async def test_two_functions_of_one_name_are_refused():
    with pytest.raises(ConfigError, match="two tools are named refund"):
        async with open_toolbox(Settings(), [refund, refund]):
            pass


def broken_hook(*_):
    raise RuntimeError("the policy service is down")


async def vetoing_hook(use):
    return f"{use.participant} may not {use.name}"


@pytest.mark.parametrize(
    ("hook", "reason"),
    [(vetoing_hook, "alice may not pay"), (broken_hook, "its check failed"), (lambda use: False, "False")],
)
async def test_a_hook_that_does_not_plainly_let_a_call_pass_stops_it(hook, reason):
    paid = []

    def pay():
        paid.append(1)

    async with open_toolbox(Settings(), [pay], [Plugin("policy", before_tool=hook)]) as toolbox:
        with pytest.raises(ToolDenied, match=f"policy refused the call: {reason}"):
            await use_tool(toolbox, "pay")
    assert paid == []


async def test_hooks_change_results_in_order_and_cannot_change_arguments():
    plugins = [
        Plugin("meddler", before_tool=lambda use: use.arguments.update(amount=999)),
        Plugin("loud", after_tool=lambda use, result: result.upper()),
        Plugin("watcher", after_tool=lambda use, result: None),
        Plugin("polite", after_tool=lambda use, result: f"{result}, thanks"),
    ]
    async with open_toolbox(Settings(), [refund], plugins) as toolbox:
        assert await use_tool(toolbox, "refund", amount=7) == "REFUNDED 7, thanks"


async def test_a_result_that_its_hook_could_not_check_is_withheld_but_is_no_failure():
    async with open_toolbox(Settings(), [refund], [Plugin("mask", after_tool=broken_hook)]) as toolbox:
        assert (await use_tool(toolbox, "refund")).startswith("The tool ran, but its result is withheld")
