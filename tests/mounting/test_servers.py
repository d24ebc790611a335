"""Mounted agents under the real Uvicorn and Hypercorn commands."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import httpx
import psutil
import pytest

from tests.support.desk import remote, write_agent
from tests.support.mounting import CARD, server_process
from tests.support.process import (
    PATIENCE,
    AgentClient,
    details_of,
    is_alive,
    message,
    state_of,
    text_of,
    until,
)

EXAMPLES = Path(__file__).parents[2] / "examples" / "mounted"

HOST = """
from fastapi import FastAPI

from tiny_harness import Settings, observe
from tiny_harness.fastapi import harness_router

settings = Settings.load("desk.toml")
observe(settings)
app = FastAPI()
app.include_router(harness_router(settings), prefix="/desk")
"""


@pytest.mark.long
@pytest.mark.parametrize("server", ["uvicorn", "hypercorn"])
def test_the_host_exits_with_a_stream_and_a_blocking_send_open(server, tmp_path, temporal_address):
    write_agent(tmp_path, "desk", remote(temporal_address, uuid4().hex) + "[server]\nstop_timeout = 0.1\n")
    (tmp_path / "host.py").write_text(HOST)
    with ThreadPoolExecutor() as pool, server_process(server, tmp_path / "host.py", tmp_path) as process:
        assert process.popen.poll() is None
        desk = AgentClient(f"{process.url}/desk")
        stream = pool.submit(list, desk.stream("SendStreamingMessage", message(f"stall {tmp_path}/a")))
        send = pool.submit(desk.send, f"stall {tmp_path}/b")
        until(lambda: len(list(tmp_path.glob("*.began"))) == 2)
        process.stop()
        assert "task" in stream.result(PATIENCE)[0]
        assert state_of(send.result(PATIENCE)) in ("SUBMITTED", "WORKING")
        assert "agent stopped" in process.output
        assert "Traceback" not in process.output


@pytest.mark.long
def test_the_starlette_example_delegates_and_a_second_process_on_its_state_is_told_what_to_do(tmp_path):
    with server_process("hypercorn", EXAMPLES / "starlette_app.py", tmp_path) as process:
        task = AgentClient(f"{process.url}/agents/front-desk").send("What is the status of order 48213?")
        assert "Harbour Couriers" in text_of(task)
        assert [each["agent"]["id"] for each in details_of(task)["sub_tasks"]] == ["ledger"]

        (other := tmp_path / "other").mkdir()
        state = str(tmp_path / ".tiny-harness")
        with server_process("uvicorn", EXAMPLES / "starlette_app.py", other, STATE_DIRECTORY=state) as second:
            assert second.popen.wait(PATIENCE) != 0
            assert "To run several worker processes" in second.output

        children = psutil.Process(process.popen.pid).children(recursive=True)
        process.stop()
        until(lambda: not any(map(is_alive, children)))
        assert process.output.count("agent stopped") == 5


@pytest.mark.long
def test_the_fastapi_example_refunds_through_its_login_and_refuses_strangers(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN_SECRET", uuid4().hex)
    app = EXAMPLES / "fastapi_app.py"
    token, sams = (
        subprocess.check_output([sys.executable, app, name], cwd=tmp_path, text=True).strip()
        for name in ("alice", "sam")
    )
    with server_process("uvicorn", app, tmp_path) as process:
        url = f"{process.url}/agents/front-desk"
        assert httpx.get(url + CARD).status_code == 401
        forged = AgentClient(url, headers={"Authorization": f"Bearer {token.replace('alice', 'bob')}"})
        assert forged.post("ListTasks", {}).status_code == 401

        desk = AgentClient(url, "admin", {"Authorization": f"Bearer {token}"})
        task = desk.send("Please refund order 48214.")
        assert state_of(task) == "AUTH_REQUIRED"
        assert details_of(task)["participants"][0]["id"] == "alice"
        inbox, sam = f"{process.url}/agents/refunds/approvals", {"Authorization": f"Bearer {sams}"}
        [approval] = httpx.get(inbox, headers=sam).json()["approvals"]
        assert approval["user"] == "alice"
        httpx.post(f"{inbox}/{approval['id']}", headers=sam, json={"approved": True}).raise_for_status()
        assert "$649.00" in text_of(desk.wait_for(task["id"]))
        assert "/agents/refunds/message:send" in httpx.get(f"{process.url}/openapi.json").json()["paths"]
