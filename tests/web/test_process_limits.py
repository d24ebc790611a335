"""What the real process does about its own memory, its open files and a slow reload."""

import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.desk import remote, write_agent
from tests.support.process import Process, text_of, until

pytestmark = pytest.mark.long
SLOW_FACTORY = """
import pathlib, time

def model():
    here = pathlib.Path(__file__).parent
    (here / "loading").touch()
    while not (here / "go").exists():
        time.sleep(0.02)
    return lambda request: None
"""


@pytest.fixture
def service(temporal_address, tmp_path):
    write_agent(
        tmp_path, "steady", remote(temporal_address, tmp_path.name) + '[heartbeat]\ninterval = "30d"\n'
    )
    few_files = ["sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh"]
    with Process("supervise", tmp_path, state_dir=tmp_path / "state", launcher=few_files) as service:
        yield service


def test_out_of_memory_the_process_exits_and_its_task_resumes(service, tmp_path):
    task = service.agent("steady").send(f"stall {tmp_path}/answer", wait=False)
    until((tmp_path / "answer.began").exists)
    process = psutil.Process(service.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 32 * 1024 * 1024,) * 2)
    assert service.wait() == 1
    assert service.logs("out of memory")

    (tmp_path / "answer").touch()
    assert text_of(service.start().agent("steady").wait_for(task["id"])) == "thinking, done"


def test_the_process_raises_its_limit_on_open_files(service):
    soft, hard = psutil.Process(service.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft == min(hard, 8192)


def test_a_slow_model_factory_at_a_reload_holds_up_no_other_agent(service, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_FACTORY)
    (tmp_path / "slow.toml").write_text(
        '[agent]\nid = "slow"\n[model]\nfactory = "slow.py:model"\n[heartbeat]\ninterval = "30d"\n'
    )
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(service.reload)
        until((tmp_path / "loading").exists)
        assert text_of(service.agent("steady").send("ping")) == "v1: ping"
        (tmp_path / "go").touch()
        assert reloading.result() == "reloaded: added slow"
