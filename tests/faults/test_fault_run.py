from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from tests.faults.deployments import OneProcess, TwoProcesses
from tests.faults.run import run

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

KINDS = [OneProcess, TwoProcesses]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They wait for much of their time, so they run together."""
    short_run = partial(run, seed=1, tasks=60, kills=5)
    with ThreadPoolExecutor(len(KINDS)) as pool:
        yield {
            kind: pool.submit(anyio.run, short_run, kind, tmp_path_factory.mktemp("run")) for kind in KINDS
        }


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_fault_run_breaks_no_guarantee(runs, kind):
    report = runs[kind].result()
    assert {name: cases for name, cases in report.broken.items() if cases} == {}
    assert report.resumed_after, "no kill interrupted any task"
    assert all(report.figures[name] for name in ("refunds paid", "sleeps", "posts answered repeated"))
    assert kind is TwoProcesses or report.figures["store errors"]
