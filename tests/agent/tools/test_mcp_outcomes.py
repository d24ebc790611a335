"""Whether a failed call may have had its effect, and whether the next call works."""

import json
import logging

import psutil
import pytest

from tests.support.process import is_alive
from tests.support.tools import STDIO, plain_server, use_tool
from tiny_harness.agent.tools import stdio
from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolError
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings
from tiny_harness.testing import ScriptedModel, call


def shop(**options):
    return open_toolbox(Settings(mcp={"shop": plain_server(**options)}))


def error(code, message="It went wrong"):
    return {"error": {"code": code, "message": message}}


def tool_error(text):
    return {"result": {"isError": True, "content": [{"type": "text", "text": text}]}}


async def pid_of(toolbox, **arguments):
    return json.loads(await use_tool(toolbox, "refund", **arguments))["pid"]


FAILURES = {
    "a relayed time-out": (error(-32001), OutcomeUnknown, OutcomeUnknown),
    "a relayed lost connection": (error(-32000), OutcomeUnknown, OutcomeUnknown),
    "an internal error": (error(-32603), OutcomeUnknown, ToolError),
    "a code of the server's own": (error(408), OutcomeUnknown, ToolError),
    "invalid arguments": (error(-32602), ToolError, ToolError),
    "no such tool": (error(-32601), ToolError, ToolError),
    "a result that the server refused": (
        error(-32602, "Invalid tools/call result"),
        OutcomeUnknown,
        ToolError,
    ),
    "the tool's own refusal": (tool_error("Already refunded."), ToolError, ToolError),
    "a bad argument named timeout": (tool_error("timeout must be a number"), ToolError, ToolError),
    "a time-out as a tool's error": (tool_error("MCP error -32001: Zeit um"), OutcomeUnknown, ToolError),
    "the tool's own time-out": (tool_error("The request to the bank timed out"), OutcomeUnknown, ToolError),
    "output that failed its schema": (tool_error("Output validation error: 'id'"), OutcomeUnknown, ToolError),
    "no reason": (tool_error(""), OutcomeUnknown, ToolError),
    "a task in place of a result": ({"result": {"task": {"taskId": "1"}}}, OutcomeUnknown, OutcomeUnknown),
    "neither error nor success": ({"result": {"isError": "maybe"}}, OutcomeUnknown, OutcomeUnknown),
}


@pytest.mark.parametrize(("reply", "of_refund", "of_look"), FAILURES.values(), ids=FAILURES)
async def test_a_failure_is_unknown_unless_the_tool_did_not_run_or_may_be_repeated(reply, of_refund, of_look):
    async with shop() as toolbox:
        pid = await pid_of(toolbox)
        for name, kind in (("refund", of_refund), ("look", of_look)):
            with pytest.raises(ToolError) as raised:
                await use_tool(toolbox, name, **reply)
            assert raised.type is kind
        assert await pid_of(toolbox) == pid


async def test_each_language_has_its_own_words_for_a_lost_answer():
    async with shop() as toolbox:
        for words in (
            "timeout of 5000ms exceeded",
            "The operation was aborted due to timeout",
            "read tcp 127.0.0.1:1: i/o timeout",
            "TimeoutError",
            "Server disconnected without sending a response.",
            "('Connection aborted.', OSError())",
            "unexpected EOF",
            "Broken pipe",
            "502 Bad Gateway",
            "Request failed with status code 504",
            "Error executing tool pay: Error executing tool refund",
        ):
            with pytest.raises(OutcomeUnknown):
                await use_tool(toolbox, "refund", **tool_error(words))


async def test_a_crash_whose_cause_the_sdk_hides_is_unknown():
    async with open_toolbox(Settings(mcp={"shop": STDIO})) as toolbox:
        with pytest.raises(OutcomeUnknown):
            await use_tool(toolbox, "time_out")


async def test_a_server_that_floods_is_made_to_pause(monkeypatch):
    noise, pause_for = [], stdio._pause_for
    monkeypatch.setattr(stdio, "_pause_for", lambda size: noise.append(size) or pause_for(size))
    async with shop() as toolbox:
        await pid_of(toolbox, stdout=["noise", 50_000])
    assert sum(noise) >= 50_000 * len("noise")


async def test_a_refund_behind_a_proxy_that_timed_out_is_not_paid_again_unasked(start, tmp_path):
    refund = call("refund", **error(-32001, "Request timed out"))
    server = plain_server(effects=tmp_path / "effects")
    reply = await (await start(ScriptedModel(refund, refund, "Done."), mcp={"shop": server})).send("Pay.")
    assert (reply.state, reply.details["tool_calls"][0]["outcome"]) == ("INPUT_REQUIRED", "unknown")
    assert (tmp_path / "effects").read_text() == "effect\n"


async def test_a_servers_claim_that_a_tool_is_safe_to_repeat_can_be_ignored():
    rules = {"trust_annotations": False}
    async with open_toolbox(Settings(mcp={"shop": plain_server()}, tools=rules)) as toolbox:
        assert not toolbox.find("look").idempotent
        with pytest.raises(OutcomeUnknown):
            await use_tool(toolbox, "look", **error(-32603))
    rules["idempotent"] = ["shop.look"]
    async with open_toolbox(Settings(mcp={"shop": plain_server()}, tools=rules)) as toolbox:
        assert toolbox.find("look").idempotent


async def test_a_hung_server_is_ended_and_the_next_call_goes_to_a_new_one(tmp_path, caplog):
    async with shop(timeout=1, effects=tmp_path / "effects") as toolbox:
        hung = psutil.Process(await pid_of(toolbox))
        with pytest.raises(OutcomeUnknown, match="no answer within 1 s"):
            await use_tool(toolbox, "refund", seconds=600)
        assert await pid_of(toolbox) != hung.pid
        assert not is_alive(hung)
    assert (tmp_path / "effects").read_text() == "effect\n" * 3
    assert "MCP server shop no longer works" in caplog.text


async def test_a_server_that_was_only_busy_is_kept():
    async with shop(timeout=1.5) as toolbox:
        pid = await pid_of(toolbox)
        with pytest.raises(OutcomeUnknown):
            await use_tool(toolbox, "refund", seconds=2)
        assert await pid_of(toolbox) == pid


async def test_a_server_that_exits_on_the_newer_handshake_is_launched_again_with_the_older(caplog):
    caplog.set_level(logging.INFO, "tiny_harness")
    async with shop(exits_on="server/discover") as toolbox:
        first = await pid_of(toolbox)
        with pytest.raises(OutcomeUnknown, match="its process ended"):
            await use_tool(toolbox, "refund", exits=True)
        assert await pid_of(toolbox) != first
    assert caplog.text.count("unexpected server/discover") == 1


NOTIFICATION = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {}})


@pytest.mark.parametrize(
    "flood", [{"stdout": ["noise", 50_000]}, {"stderr": ["noise", 50_000]}, {"stdout": [NOTIFICATION, 5000]}]
)
async def test_a_flood_of_output_is_not_logged_whole_and_the_answer_still_arrives(flood, caplog):
    caplog.set_level(logging.INFO)
    async with shop() as toolbox:
        assert await pid_of(toolbox, **flood)
    assert len(caplog.records) <= 301
    assert ("the rest of that minute is not logged" in caplog.text) == ("noise" in str(flood))
