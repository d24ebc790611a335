import pytest

from tests.faults.deployments import OneProcess, TwoProcesses
from tests.faults.run import run

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


@pytest.mark.parametrize("kind", [OneProcess, TwoProcesses])
async def test_a_short_fault_run_breaks_no_guarantee(kind, tmp_path):
    report = await run(kind, tmp_path, seed=1, tasks=60, kills=5)
    assert {name: cases for name, cases in report.broken.items() if cases} == {}
    assert report.resumed_after, "no kill interrupted any task"
    assert all(report.figures[name] for name in ("refunds paid", "sleeps", "posts answered repeated"))
    assert kind is TwoProcesses or report.figures["store errors"]
