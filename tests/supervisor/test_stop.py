"""Stopping the real process, and every way of failing to start it."""

import os
import pty
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.desk import ORDERS_SERVER, REFUND_TOOL, call, write_agent
from tests.support.process import (
    COMMAND,
    PATIENCE,
    Process,
    details_of,
    is_alive,
    run_command,
    state_of,
    text_of,
    until,
)

pytestmark = pytest.mark.long


def agents_that(service, message):
    return [record["agent"] for record in service.logs(message)]


def test_sigterm_closes_streams_lets_a_tool_finish_and_stops_in_reverse_order(tmp_path):
    files = [
        write_agent(tmp_path, "ledger", ORDERS_SERVER),  # The slowest to start, and still the first.
        write_agent(tmp_path, "refunds", REFUND_TOOL),
        write_agent(tmp_path, "desk"),
    ]
    effects = tmp_path / "effects"
    with Process("supervise", *files, state_dir=tmp_path / "state") as service:
        assert agents_that(service, "agent started") == ["ledger", "refunds", "desk"]
        refunds = service.agent("refunds")
        task = refunds.send(call("refund", path=effects), wait=False)
        until(effects.exists)
        stream = refunds.stream("SubscribeToTask", {"id": task["id"]})
        assert state_of(next(stream)["task"]) == "WORKING"
        children = service.descendants()

        service.signal(signal.SIGTERM)
        assert "COMPLETED" not in str(list(stream))
        service.wait_for_log("agent stopped")
        assert all(map(is_alive, children)), "Temporal and the MCP server must outlast the running tool"
        (tmp_path / "effects.release").touch()

        assert service.wait() == 0
        assert agents_that(service, "agent stopped") == ["desk", "refunds", "ledger"]
        assert not [child for child in children if is_alive(child)]
        assert len(service.logs()) == len(service.stderr.splitlines()), "every line is a JSON record"
        assert {record["level"] for record in service.logs()} == {"INFO"}

        service.start()
        task = refunds.wait_for(task["id"])
    assert "refund made" in text_of(task)
    assert details_of(task)["tool_calls"] == [{"name": "refund", "outcome": "ok"}]
    assert effects.read_text() == "refunded\n"


def test_a_tool_that_outlasts_the_stop_timeout_does_not_hold_up_the_exit(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "from tiny_harness_supervisor import signals\nsignals._EXIT_SECONDS = 0.1\n"
        "def nap() -> None:\n    'Nap.'\n    pathlib.Path('asleep').touch()\n    time.sleep(600)\n"
    )
    file = write_agent(tmp_path, "a", '[tools]\npython = ["slow.py:nap"]\n[server]\nstop_timeout = 0.1\n')
    with Process("supervise", file, state_dir="state", cwd=tmp_path) as service:
        service.agent("a").send(call("nap"), wait=False)
        until((tmp_path / "asleep").exists)
        assert service.stop() == 0


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    effects = tmp_path / "effects"
    with Process("supervise", write_agent(tmp_path, "a", REFUND_TOOL), state_dir=tmp_path / "s") as service:
        service.agent("a").send(call("refund", path=effects), wait=False)
        until(effects.exists)
        children = service.descendants()
        service.signal(signal.SIGINT)
        service.wait_for_log("press Ctrl-C again")
        assert service.stop(signal.SIGINT) == 130
        assert not service.logs("agent stopped")
        until(lambda: not any(map(is_alive, children)))


def test_closing_the_terminal_stops_the_service(tmp_path):
    screen, terminal = pty.openpty()
    arguments = ["supervise", write_agent(tmp_path, "a"), "--bind=127.0.0.1:0", f"--state-dir={tmp_path}/s"]
    with subprocess.Popen([COMMAND, *arguments], stdout=terminal, stderr=terminal) as service:
        try:
            os.close(terminal)
            with open(screen) as lines:
                assert any(line.startswith("Try: ") for line in lines)
            children = psutil.Process(service.pid).children()
            service.send_signal(signal.SIGHUP)
            service.wait(PATIENCE)
            assert not any(map(is_alive, children))
        finally:
            service.kill()


def test_a_killed_temporal_server_stops_everything_in_order_and_exits_1(tmp_path):
    files = [write_agent(tmp_path, name) for name in ("a", "b")]
    with Process("supervise", *files, state_dir=tmp_path / "state") as service:
        [temporal] = [child for child in service.descendants() if child.name() == "temporal"]
        temporal.kill()
        assert service.wait() == 1
    assert agents_that(service, "agent stopped") == ["b", "a"]
    assert "embedded Temporal server" in service.logs()[-1]["msg"]
    assert "Traceback" not in service.stderr


def test_a_failed_start_unwinds_what_had_started_and_names_the_cause(tmp_path):
    write_agent(tmp_path, "a")
    write_agent(tmp_path, "b", '[mcp.broken]\ncommand = "python"\nargs = ["-c", "raise SystemExit(3)"]\n')
    write_agent(tmp_path, "c")
    with Process("supervise", tmp_path, state_dir=tmp_path / "state", wait=False) as service:
        children = until(service.descendants)
        assert service.wait() == 1
    assert agents_that(service, "agent started") == agents_that(service, "agent stopped") == ["a"]
    cause = service.logs()[-1]["msg"]
    assert "b.toml" in cause and "broken" in cause
    assert "Traceback" not in service.stderr
    assert not any(map(is_alive, children))


def test_sigterm_during_the_start_is_a_clean_stop(tmp_path):
    write_agent(tmp_path, "a")
    write_agent(
        tmp_path, "b", '[mcp.mute]\ncommand = "python"\nargs = ["-c", "import time; time.sleep(600)"]\n'
    )
    with Process("supervise", tmp_path, state_dir=tmp_path / "state", wait=False) as service:
        service.wait_for_log("agent started")
        children = service.descendants()
        assert service.stop() == 0
    assert agents_that(service, "agent stopped") == ["a"]
    until(lambda: not any(map(is_alive, children)))


@pytest.mark.parametrize("verb", [["supervise"], ["serve", "--config"]])
def test_a_busy_port_is_one_line_and_nothing_starts(tmp_path, verb):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        bind = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run_command(*verb, write_agent(tmp_path, "a"), "--bind", bind, "--state-dir", tmp_path / "s")
    [line] = result.stderr.splitlines()
    assert (result.returncode, line.startswith(f"Cannot listen on {bind}: the port is in use")) == (1, True)
    assert not (tmp_path / "s").exists()


def test_all_mistakes_in_all_files_are_reported_at_once_and_nothing_starts(tmp_path):
    (tmp_path / "a.toml").write_text("[openai\n")
    (tmp_path / "b.toml").write_text('[openai]\nmodle = "m"\n[store]\nurl_env = "NO_SUCH_VARIABLE"\n')
    write_agent(tmp_path, "c")
    write_agent(tmp_path, "d", agent_id="c")
    result = run_command("supervise", ".", cwd=tmp_path)
    assert result.returncode == 2
    for expected in (
        "a.toml is not valid TOML",
        'Did you mean "model"?',
        "NO_SUCH_VARIABLE",
        "c.toml and d.toml",
    ):
        assert expected in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / ".tiny-harness").exists()
