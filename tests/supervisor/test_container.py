"""The real command as in a container: process 1, a read-only root, and a user with no name and no home.

A user namespace gives all of that without privileges.
"""

import fcntl
import os
import pty
import signal
import subprocess
import termios
from pathlib import Path

import anyio
import httpx
import psutil
import psycopg
import pytest

from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.postgres import new_database
from tests.support.process import COMMAND, PATIENCE, Process, details_of, is_alive, text_of, until
from tiny_harness.config.service import EmbeddedSettings
from tiny_harness.durable.binary import temporal_binary

pytestmark = pytest.mark.long

READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,bind,ro / && cd "$0" && exec "$@"'
# Like npx and uvx, the launcher stays as the server's parent. It also leaves a helper behind.
LAUNCHED = """
[mcp.orders]
command = "sh"
args = ["-c", "(sleep 600 >/dev/null &); {python} orders.py; true"]
"""


def as_process_one(volume, *variables):
    path = f"{anyio.run(temporal_binary, EmbeddedSettings()).parent}:/usr/bin:/bin"
    return [
        *("unshare", "--map-root-user", "--mount", "sh", "-c", READ_ONLY, str(volume)),
        *("unshare", "--map-user=54321", "--map-group=54321", "--pid", "--kill-child", "--mount-proc"),
        *("env", "-i", f"PATH={path}", *variables),
    ]


class Container(Process):
    def __init__(self, *arguments, volume, variables=(), **options):
        launcher = as_process_one(volume, *variables)
        super().__init__(*arguments, state_dir=volume / "state", launcher=launcher, **options)

    def process_one(self):
        return process_one(self.pid)

    def signal(self, number):
        self.process_one().send_signal(number)


def process_one(launcher):
    def is_one(process):
        return "\t1\nNSpgid" in Path(f"/proc/{process.pid}/status").read_text()

    def found():
        try:
            return next(filter(is_one, psutil.Process(launcher).children()), None)
        except OSError:  # It was `mount`, and has ended.
            return None

    return until(found)


def test_it_reaps_orphans_reloads_resumes_after_a_kill_and_stops_on_sigterm(tmp_path):
    server = LAUNCHED.format(python=Path(COMMAND).with_name("python"))
    file, effects = write_agent(tmp_path, "a", REFUND_TOOL + server), tmp_path / "effects"
    with Container("supervise", file, volume=tmp_path) as service:
        agent = service.agent("a")
        assert "shipped" in text_of(agent.send(call("get_order", order="1")))
        [orphan] = [child for child in service.process_one().children() if child.name() == "sleep"]
        write_agent(tmp_path, "a", REFUND_TOOL + server, instructions="version two")
        assert service.reload().startswith("reloaded")
        until(lambda: not orphan.is_running(), "the first server's orphan to be reaped")
        until(lambda: all(map(is_alive, service.descendants())), "no zombies")

        refund = agent.send(call("refund", path=effects), wait=False)["id"]
        answer = agent.send(f"stall {tmp_path}/go", wait=False)["id"]
        until(lambda: effects.exists() and (tmp_path / "go.began").exists())
        service.kill()
        (tmp_path / "go").touch()
        service.start()  # With the same process ids.

        assert text_of(agent.wait_for(answer)) == "thinking, done"
        assert details_of(agent.wait_for(refund))["tool_calls"] == [{"name": "refund", "outcome": "unknown"}]
        assert effects.read_text() == "refunded\n"
        assert service.stop() == 0
        assert service.logs("agent stopped")


def test_sigterm_ends_it_before_it_has_read_its_files(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(600)\n")
    flags = ["--participant", "slow.py:participant"]
    with Container("supervise", write_agent(tmp_path, "a"), *flags, volume=tmp_path, wait=False) as service:
        until((tmp_path / "importing").exists)
        assert (service.stop(), service.stderr) == (128 + signal.SIGTERM, "")
        assert not (tmp_path / "state").exists()


def test_a_mistake_keeps_its_exit_code(tmp_path):
    with Container("supervise", tmp_path / "missing.toml", volume=tmp_path, wait=False) as service:
        assert service.wait() == 2


def test_a_missing_temporal_cli_is_explained(tmp_path):
    file = write_agent(tmp_path, "a")
    with Container("supervise", file, volume=tmp_path, variables=["PATH=/nowhere"], wait=False) as service:
        assert service.wait() == 1
        assert service.logs("no home to fetch it to") and "Traceback" not in service.stderr


def test_ctrl_c_at_a_terminal_counts_once(tmp_path):
    screen, terminal = pty.openpty()
    command = [COMMAND, "supervise", write_agent(tmp_path, "a"), "--bind=127.0.0.1:0"]
    with (
        subprocess.Popen(
            [*as_process_one(tmp_path), *command],
            stdout=terminal,
            stderr=terminal,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0),
        ) as service,
        open(screen) as lines,
    ):
        try:
            assert any(line.startswith("Try: ") for line in lines)
            os.write(screen, b"\x03")
            assert service.wait(PATIENCE) == 0
        finally:
            service.kill()
            os.close(terminal)


def test_a_database_outage_fails_readiness_and_not_liveness(tmp_path):
    server, _, name = (url := new_database()).rpartition("/")
    file = write_agent(tmp_path, "a", '[store]\nurl_env = "STORE_URL"\n')
    with (
        Container("supervise", file, volume=tmp_path, variables=[f"STORE_URL={url}"]) as service,
        psycopg.connect(f"{server}/postgres", autocommit=True) as admin,
        httpx.Client(base_url=service.url, headers={"Host": "192.0.2.7:8080"}, timeout=PATIENCE) as kubelet,
    ):

        def probes():
            return [kubelet.get(path).status_code for path in ("/health/live", "/health")]

        assert probes() == [200, 200]
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        assert probes() == [200, 503]
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        until(lambda: probes() == [200, 200])
