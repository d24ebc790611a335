import json
import logging
import socket
import subprocess
import sys
from contextlib import contextmanager

import anyio
import psutil
import pytest

from tests.support.process import is_alive, until
from tests.support.tools import MCP_SERVER, STDIO, use_tool
from tiny_harness.agent.tools.tool import OutcomeUnknown, ToolError, ToolUnavailable
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings
from tiny_harness.errors import HarnessError
from tiny_harness.telemetry.redaction import add_secrets
from tiny_harness.telemetry.spans import begin_trace, within

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@contextmanager
def http_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, MCP_SERVER, "http", str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "open-sesame")


@pytest.fixture(scope="module")
def url():
    with http_server() as url:
        yield url


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_one_session_carries_results_errors_keys_and_large_answers(transport, url):
    server = STDIO if transport == "stdio" else {"url": url, "token_env": "SHOP_TOKEN"}
    async with open_toolbox(Settings(mcp={"shop": server | {"timeout": 3}})) as toolbox:
        assert toolbox.find("add").qualified_name == "shop.add"
        assert [toolbox.find(name).idempotent for name in ("add", "about", "crash")] == [True, True, False]
        with within(begin_trace({"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"})):
            about = json.loads(await use_tool(toolbox, "about"))
        assert about["meta"]["tiny-harness/idempotency-key"] == "key-1"
        assert TRACE in about["meta"]["traceparent"]
        assert await use_tool(toolbox, "flood", size=3_000_000) == "x" * 3_000_000
        assert (await use_tool(toolbox, "picture")).startswith("a caption\n[The tool also returned image")
        with pytest.raises(ToolError, match="the shop is closed") as refusal:
            await use_tool(toolbox, "refuse")
        assert refusal.type is ToolError

        async def hang():
            with pytest.raises(OutcomeUnknown, match="no answer within 3 s"):
                await use_tool(toolbox, "hang")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hang)
            assert await use_tool(toolbox, "add", a=2, b=3) == "5"
        assert json.loads(await use_tool(toolbox, "about"))["pid"] == about["pid"]


async def test_a_server_sees_only_its_own_secrets_and_its_output_is_logged_redacted(monkeypatch, caplog):
    monkeypatch.setenv("SHOP_KEY", "shop-key-of-the-test")
    settings = Settings(mcp={"shop": STDIO | {"env_from": ["SHOP_KEY"], "env": {"REGION": "eu"}}})
    add_secrets(settings.secrets())
    caplog.set_level(logging.INFO, "tiny_harness")
    async with open_toolbox(settings) as toolbox:
        env = json.loads(await use_tool(toolbox, "about"))["env"]
        await use_tool(toolbox, "complain", variable="SHOP_KEY")
    assert (env["SHOP_KEY"], env["REGION"]) == ("shop-key-of-the-test", "eu")
    assert "SHOP_TOKEN" not in env
    assert "MCP server shop: my key is" in caplog.text
    assert "wrote to stdout: a banner" in caplog.text
    assert "shop-key-of-the-test" not in caplog.text


async def test_a_dead_server_is_launched_again_and_what_it_left_behind_is_ended(tmp_path):
    async with open_toolbox(Settings(mcp={"shop": STDIO})) as toolbox:
        first = [psutil.Process(pid) for pid in json.loads(await use_tool(toolbox, "dig_in"))["pids"]]
        with pytest.raises(OutcomeUnknown, match="MCP server shop: its process ended"):
            await use_tool(toolbox, "crash", path=str(tmp_path / "effects"))
        second = [psutil.Process(pid) for pid in json.loads(await use_tool(toolbox, "dig_in"))["pids"]]
    until(lambda: not any(map(is_alive, first + second)))
    assert (tmp_path / "effects").read_text() == "effect\n"


async def test_a_server_that_died_while_idle_costs_no_call():
    others = psutil.Process().children()
    async with open_toolbox(Settings(mcp={"shop": STDIO})) as toolbox:
        server = psutil.Process(json.loads(await use_tool(toolbox, "about"))["pid"])
        [warden] = set(psutil.Process().children()) - {server, *others}
        server.kill()
        # The warden is let go once the death is noticed. A call before that is rightly unknown.
        await anyio.to_thread.run_sync(until, lambda: not is_alive(warden))
        assert await use_tool(toolbox, "add", a=1, b=1) == "2"


async def test_an_http_server_that_is_down_gets_no_call_and_is_used_again_when_it_is_back(tmp_path):
    with http_server() as url:
        async with open_toolbox(Settings(mcp={"shop": {"url": url, "token_env": "SHOP_TOKEN"}})) as toolbox:
            server = psutil.Process(json.loads(await use_tool(toolbox, "about"))["pid"])
            with pytest.raises(OutcomeUnknown):
                await use_tool(toolbox, "crash", path=str(tmp_path / "effects"))
            until(lambda: not is_alive(server))
            for _ in range(2):
                with pytest.raises(ToolUnavailable, match="MCP server shop"):
                    await use_tool(toolbox, "add", a=1, b=1)
            with http_server(int(url.split(":")[2].removesuffix("/mcp"))):
                assert await use_tool(toolbox, "add", a=1, b=1) == "2"
    assert (tmp_path / "effects").read_text() == "effect\n"


async def test_every_server_that_cannot_start_is_named_with_its_cause(url):
    servers = {
        "absent": {"command": "no-such-program"},
        "broken": {"command": "python", "args": ["-c", "import no_such_module"]},
        "locked": {"url": url},
    }
    with pytest.raises(HarnessError) as raised:
        async with open_toolbox(Settings(mcp=servers)):
            pass
    absent, broken, locked = str(raised.value).splitlines()
    assert "MCP server absent could not start: No such file or directory: no-such-program" in absent
    assert "MCP server broken" in broken and "No module named 'no_such_module'" in broken
    assert "MCP server locked could not be reached: it answered HTTP 401" in locked


async def test_servers_launch_together(tmp_path):
    def after(mine, other):
        script = f'touch {mine}; until [ -e {other} ]; do sleep 0.1; done; exec "$0" "$1"'
        return {"command": "sh", "args": ["-c", script, sys.executable, MCP_SERVER], "cwd": tmp_path}

    async with open_toolbox(Settings(mcp={"eu": after("eu", "us"), "us": after("us", "eu")})) as toolbox:
        assert toolbox.find("add") is None
        assert await use_tool(toolbox, "eu_add", a=1, b=2) == await use_tool(toolbox, "us_add", a=2, b=1)


def test_a_stubborn_server_and_its_child_do_not_outlive_our_sigkill():
    program = """
import anyio
from tests.support.tools import STDIO, use_tool
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings

async def main():
    async with open_toolbox(Settings(mcp={"shop": STDIO})) as toolbox:
        await use_tool(toolbox, "dig_in")
        print("ready", flush=True)
        await anyio.sleep_forever()

anyio.run(main)
"""
    root = MCP_SERVER.removesuffix("tests/support/mcp_server.py")
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=root) as agent:
        try:
            assert agent.stdout.readline() == b"ready\n"
            descendants = psutil.Process(agent.pid).children(recursive=True)
        finally:
            agent.kill()
    assert "sleep" in [process.name() for process in descendants]
    until(lambda: not any(map(is_alive, descendants)))
