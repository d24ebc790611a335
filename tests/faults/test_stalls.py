"""A stall that outlasts every time-out of Temporal's interrupts no healthy tool."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.desk import call, write_agent
from tests.support.process import Process, details_of, until

pytestmark = pytest.mark.long

BLOCK = '''
import time


async def block() -> None:
    """Hold the event loop."""
    time.sleep(14)
'''


def block_the_loop(service):
    assert details_of(service.agent("desk").send(call("block")))["tool_calls"][0]["outcome"] == "ok"


def suspend_temporal(service):
    [temporal] = [child for child in service.descendants() if "start-dev" in child.cmdline()]
    temporal.suspend()
    time.sleep(19)
    temporal.resume()


def suspend_the_process(service):
    service.signal(signal.SIGSTOP)
    time.sleep(30)
    service.signal(signal.SIGCONT)


STALLS = [block_the_loop, suspend_temporal, suspend_the_process]


def refund_through(stall, folder):
    write_agent(folder, "desk", '[tools]\npython = ["brain.py:refund", "block.py:block"]\ntimeout = "2m"\n')
    (folder / "block.py").write_text(BLOCK)
    with Process("supervise", folder, state_dir=folder / "state") as service:
        desk = service.agent("desk")
        task = desk.send(call("refund", path=folder / "effects"), wait=False)
        until((folder / "effects").exists)
        time.sleep(1)  # For the activity to begin.
        stall(service)
        time.sleep(6)  # For the activity's next heartbeat to be refused, and its retry to begin.
        (folder / "effects.release").touch()
        return details_of(desk.wait_for(task["id"]))["tool_calls"], (folder / "effects").read_text()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They only wait, so they run together."""
    with ThreadPoolExecutor(len(STALLS)) as pool:
        yield {
            stall: pool.submit(refund_through, stall, tmp_path_factory.mktemp("stall")) for stall in STALLS
        }


@pytest.mark.parametrize("stall", STALLS)
def test_a_running_tool_finishes_and_its_result_counts(runs, stall):
    assert runs[stall].result() == ([{"name": "refund", "outcome": "ok"}], "refunded\n")
