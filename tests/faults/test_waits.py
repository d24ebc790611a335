"""One `kill -9` among waits and a refund, and a restart without Temporal's database."""

import json
import time
from types import SimpleNamespace

import httpx
import pytest

from tests.support.desk import call, write_agent
from tests.support.process import Process, details_of, run_command, text_of, until

pytestmark = pytest.mark.long

WAIT_SECONDS = 15  # So that they end after the restart, by a timer that has to be made again.
TOOLS = """
import time
from pathlib import Path

from tiny_harness import ToolUse


def estimate(use: ToolUse) -> None:
    Path(use.name).write_text(use.callback_url)


def estimate_urgent(use: ToolUse) -> None:
    estimate(use)


def find_refund(use):
    Path("checked").write_text(str(time.time()))
    return "found"
"""
# With no heartbeat to rescue a task, only the start-up can.
SETTINGS = f"""
[heartbeat]
interval = "30d"
[tools]
builtin = ["sleep"]
python = ["brain.py:refund", "garage.py:estimate", "garage.py:estimate_urgent"]
deferred = {{ estimate = "7d", estimate_urgent = {WAIT_SECONDS} }}
verify = {{ refund = "garage.py:find_refund" }}
"""


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waits")
    write_agent(folder, "desk", SETTINGS)
    (folder / "garage.py").write_text(TOOLS)
    with Process("supervise", folder, state_dir=folder / "state", cwd=folder) as service:
        desk = service.agent("desk")
        sent = run_command("send", desk.url, call("estimate"), "--participant", "alice", "--json")
        orders = {
            "sleeping": call("sleep", seconds=WAIT_SECONDS, reason="Soon."),
            "expiring": call("estimate_urgent"),
            "refunding": call("refund", path=folder / "effects"),
        }
        ids = {name: desk.send(order, wait=False)["id"] for name, order in orders.items()}
        until(lambda: all("until" in str(desk.get(ids[name])["status"]) for name in ("sleeping", "expiring")))
        until((folder / "effects").exists)
        killed_at = time.time()
        service.kill()
        for file in folder.glob("state/temporal.db*"):
            file.unlink()
        service.start()
        yield SimpleNamespace(folder=folder, desk=desk, sent=sent, killed_at=killed_at, **ids)


def test_send_has_left_at_the_long_wait_and_the_post_still_counts(crash):
    assert (crash.sent.returncode, "waits for an answer from outside" in crash.sent.stderr) == (3, True)
    assert httpx.post((crash.folder / "estimate").read_text(), content="$450").json()["status"] == "accepted"
    assert "$450" in text_of(crash.desk.wait_for(json.loads(crash.sent.stdout)["id"]))


def test_a_sleep_ends_at_its_time(crash):
    task = crash.desk.wait_for(crash.sleeping)
    [sleep] = task["metadata"]["tiny-harness/timeline"]
    assert "The sleep is over" in text_of(task)
    assert sleep["ended_at"] >= sleep["started_at"] + WAIT_SECONDS


def test_a_deferred_call_still_expires(crash):
    assert "No answer came" in text_of(crash.desk.wait_for(crash.expiring))
    assert httpx.post((crash.folder / "estimate_urgent").read_text()).status_code == 410


def test_no_check_runs_within_ten_seconds_of_the_kill(crash):
    task = crash.desk.wait_for(crash.refunding)
    assert details_of(task)["tool_calls"] == [{"name": "refund", "outcome": "ok"}]
    assert float((crash.folder / "checked").read_text()) >= crash.killed_at + 10
    assert (crash.folder / "effects").read_text() == "refunded\n"
