"""The real process under a stand-in for systemd, and the unit files under systemd's own checks."""

import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.desk import write_agent
from tests.support.process import COMMAND, PATIENCE, AgentClient, Process, text_of

pytestmark = pytest.mark.long
ROOT = Path(__file__).parents[2]

# What systemd does between fork and exec: the socket becomes descriptor 3, and the variables name the pid.
PASS_SOCKET = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()), WATCHDOG_PID=str(os.getpid()))
os.execv(sys.argv[2], sys.argv[2:])
"""


def test_the_service_notifies_systemd_and_serves_the_socket_that_it_was_passed(tmp_path, tmp_path_factory):
    notify_path = str(tmp_path_factory.mktemp("n") / "n")  # A socket's path must be short.
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
        socket.create_server(("127.0.0.1", 0)) as port,
        ThreadPoolExecutor() as pool,
    ):
        notices.bind(notify_path)
        notices.settimeout(PATIENCE)
        address = f"127.0.0.1:{port.getsockname()[1]}"
        agent = AgentClient(f"http://{address}/agents/a")

        def next_notice(watchdog=False):
            while (notice := notices.recv(4096).decode()) == "WATCHDOG=1" and not watchdog:
                pass
            return dict(line.split("=", 1) for line in notice.splitlines())

        early = pool.submit(agent.send, "before the start")
        with Process(
            *("supervise", write_agent(tmp_path, "a").parent),
            state_dir=tmp_path / "state",
            env={"NOTIFY_SOCKET": notify_path, "WATCHDOG_USEC": "600000"},
            launcher=[sys.executable, "-c", PASS_SOCKET, str(port.fileno())],
            pass_fds=[port.fileno()],
            wait=False,
        ) as service:
            assert next_notice() == {"READY": "1", "STATUS": f"Serving a at {address}"}
            assert text_of(agent.send("at once")) == "v1: at once"
            assert text_of(early.result()) == "v1: before the start"
            assert [next_notice(watchdog=True) for _ in range(3)] == [{"WATCHDOG": "1"}] * 3

            write_agent(tmp_path, "b")
            service.signal(signal.SIGHUP)
            assert next_notice().keys() == {"RELOADING", "MONOTONIC_USEC", "STATUS"}
            assert next_notice() == {"READY": "1", "STATUS": f"Serving a, b at {address}"}

            service.signal(signal.SIGTERM)
            assert next_notice()["STOPPING"] == "1"
            assert service.wait() == 0
        socket.create_connection(port.getsockname()).close()  # The port is still open for the next start.


def analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, check=False)


def test_the_units_pass_verification(tmp_path):
    units = []
    for unit in (ROOT / "systemd").glob("tiny-harness.*"):
        units.append(tmp_path / unit.name)
        units[-1].write_text(unit.read_text().replace("/opt/tiny-harness/bin/tiny-harness", COMMAND))
    result = analyze("verify", *units)
    assert (len(units), result.returncode) == (2, 0)
    assert "tiny-harness" not in result.stderr


def test_the_service_is_well_sandboxed():
    report = analyze("security", "--offline=true", ROOT / "systemd/tiny-harness.service").stdout
    assert float(re.search(r"exposure level for \S+ (\d+\.\d)", report)[1]) <= 2.0


def test_servers_that_npx_and_uvx_fetch_may_run():
    lines = (ROOT / "systemd/tiny-harness.service").read_text().splitlines()
    [home] = [
        line.removeprefix("Environment=HOME=") for line in lines if line.startswith("Environment=HOME=")
    ]
    assert f"ExecPaths={home}" in lines
    assert not any(line.startswith("MemoryDenyWriteExecute=") for line in lines)
