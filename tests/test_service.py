import io
import json
import signal
import subprocess
import sys
import uuid

import anyio.to_thread
import httpx
import pytest

from tests.support.desk import remote, write_agent
from tests.support.process import PATIENCE, AgentClient, text_of
from tiny_harness import Settings
from tiny_harness.service import running_harness

PROGRAM = """
import sys, anyio
from tiny_harness import Settings
from tiny_harness.service import serve
sys.exit(anyio.run(serve, Settings.load(sys.argv[1], overrides={"server": {"bind": sys.argv[2]}})))
"""


@pytest.fixture
def settings(tmp_path, temporal_address):
    file = write_agent(tmp_path, f"solo-{uuid.uuid4().hex[:8]}", remote(temporal_address))
    return Settings.load(file, overrides={"state_dir": tmp_path, "server": {"bind": "127.0.0.1:0"}})


async def test_a_running_harness_answers_at_the_root_of_its_real_port_until_the_block_ends(settings):
    logs = io.StringIO()
    async with httpx.AsyncClient() as http:
        async with running_harness(settings, log_stream=logs) as running:
            task = await anyio.to_thread.run_sync(AgentClient(running.base_url).send, "hello")
            assert text_of(task) == "v1: hello"
            for path in ("health", "health/live"):
                assert (await http.get(f"{running.base_url}/{path}")).json() == {"status": "ok"}
            assert running.settings.server.bind in running.base_url
            assert await running.client.service_client.check_health()
        with pytest.raises(httpx.ConnectError):
            await http.get(running.base_url)
    assert json.loads(logs.getvalue().splitlines()[-1])["msg"] == "agent stopped"


async def test_an_agent_behind_a_proxy_answers_whether_or_not_the_prefix_is_stripped(settings):
    settings = settings.replace({"server": {"base_url": "https://agents.example/x/b"}})
    async with running_harness(settings) as running, httpx.AsyncClient() as http:
        for prefix in ("", "/x/b"):
            card = await http.get(
                f"http://{running.settings.server.bind}{prefix}/.well-known/agent-card.json"
            )
            assert card.json()["supportedInterfaces"][0]["url"].startswith("https://agents.example/x/b")


async def test_an_error_in_the_block_comes_out_as_itself(settings):
    with pytest.raises(KeyError):
        async with running_harness(settings):
            raise KeyError


@pytest.mark.long
def test_serve_returns_1_for_a_busy_port_and_0_after_sigterm(tmp_path):
    command = [sys.executable, "-c", PROGRAM, write_agent(tmp_path, "a")]
    with subprocess.Popen(
        [*command, "127.0.0.1:0"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as first:
        try:
            messages = (json.loads(line)["msg"] for line in first.stderr)
            url = next(text for text in messages if text.startswith("ready at ")).split()[-1]
            assert text_of(AgentClient(url).send("hello")) == "v1: hello"

            second = subprocess.run([*command, url.removeprefix("http://")], capture_output=True, check=False)
            assert second.returncode == 1 and "the port is in use" in json.loads(second.stderr)["msg"]

            first.send_signal(signal.SIGTERM)
            assert "agent stopped" in list(messages)
            assert first.wait(PATIENCE) == 0
        finally:
            first.kill()
