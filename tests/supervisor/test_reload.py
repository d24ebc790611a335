"""SIGHUP on one real process, whose agent `steady` is under traffic throughout."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import Process, details_of, text_of, until

pytestmark = pytest.mark.long
BROKEN_SERVER = '[mcp.broken]\ncommand = "python"\nargs = ["-c", "raise SystemExit(3)"]\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reload")


@pytest.fixture(scope="module")
def running(folder):
    write_agent(folder, "steady")
    with Process("supervise", folder, state_dir=folder / "state") as service:
        yield service


@pytest.fixture
def service(running, folder):
    """Has the agents `edited` and `steady`, and checks that `steady` never misses a beat."""
    for stale in {*folder.glob("*.toml")} - {folder / "steady.toml"}:
        stale.unlink()
    write_agent(folder, "edited", REFUND_TOOL)
    running.reload()
    done = threading.Event()

    def traffic():
        answers = {text_of(running.agent("steady").send("ping"))}
        while not done.wait(0.1):
            answers.add(text_of(running.agent("steady").send("ping")))
        return answers

    with ThreadPoolExecutor() as pool:
        answers = pool.submit(traffic)
        yield running
        done.set()
        assert answers.result() == {"v1: ping"}
    assert [record["agent"] for record in running.logs("agent started")].count("steady") == 1


def roster(service):
    return [agent["id"] for agent in service.get("/agents").json()["agents"]]


def test_nothing_restarts_when_only_a_comment_changed(service, folder):
    write_agent(folder, "edited", REFUND_TOOL + "# a comment\n")
    assert service.reload() == "reloaded: no change"


def test_a_changed_agent_finishes_its_running_tool_and_comes_back_with_its_task(service, folder, tmp_path):
    edited, effects = service.agent("edited"), tmp_path / "effects"
    task = edited.send(call("refund", path=effects), wait=False)
    until(effects.exists)
    write_agent(folder, "edited", REFUND_TOOL, instructions="version two")
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(service.reload)
        until(lambda: edited.post("GetTask", {"id": task["id"]}).status_code == 503)
        (tmp_path / "effects.release").touch()
        assert outcome.result() == "reloaded: restarted edited"
    assert text_of(edited.send("hello")) == "v2: hello"
    assert details_of(edited.wait_for(task["id"]))["tool_calls"] == [{"name": "refund", "outcome": "ok"}]


def test_a_delegation_to_a_sibling_that_is_draining_waits_for_its_return(service, folder, tmp_path):
    write_agent(folder, "added", '[[agents]]\nid = "edited"\n[retries.default]\nmaximum_attempts = 1\n')
    service.reload()
    edited, added, effects = service.agent("edited"), service.agent("added"), tmp_path / "effects"
    task = edited.send(call("refund", path=effects), wait=False)
    until(effects.exists)
    write_agent(folder, "edited", REFUND_TOOL, instructions="version two")
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(service.reload)
        until(lambda: edited.post("GetTask", {"id": task["id"]}).headers.get("Retry-After") == "1")
        waiting = added.send(call("ask_edited", request="hello"), wait=False)
        service.wait_for_log("edited could not be asked, and is tried again", count=2)
        (tmp_path / "effects.release").touch()
        assert outcome.result() == "reloaded: restarted edited"
    assert "v2: hello" in text_of(added.wait_for(waiting["id"]))


def test_a_new_file_is_started_and_a_deleted_one_is_stopped(service, folder):
    write_agent(folder, "added", '[[agents]]\nid = "steady"\n')
    (folder / "edited.toml").unlink()
    assert service.reload() == "reloaded: added added; removed edited"
    assert roster(service) == ["added", "steady"]
    assert "v1: hello" in text_of(service.agent("added").send(call("ask_steady", request="hello")))
    assert service.get("/agents/edited/.well-known/agent-card.json").status_code == 404


def test_an_edit_to_a_python_tool_restarts_its_agent_unless_it_is_broken(service, folder):
    write_agent(folder, "edited", '[tools]\npython = ["price.py:price"]\n')
    for price in ("'9 EUR'", "'12 EUR'"):
        (folder / "price.py").write_text(f"def price() -> str:\n    'The price.'\n    return {price}\n")
        assert service.reload() == "reloaded: restarted edited"
    (folder / "price.py").write_text("def price(:\n")
    assert "price.py could not be imported" in service.reload()
    assert "12 EUR" in text_of(service.agent("edited").send(call("price")))


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        ("[budget]\nmax_stepz = 1\n", "max_stepz"),
        ('[o11y]\nlog_level = "DEBUG"\n', "[o11y] log_level can only change with a restart"),
    ],
)
def test_an_invalid_edit_is_logged_and_changes_nothing(service, folder, edit, complaint):
    write_agent(folder, "edited", edit, instructions="version two")
    write_agent(folder, "added")
    outcome = service.reload()
    assert outcome.startswith("reload refused") and complaint in outcome
    assert roster(service) == ["edited", "steady"]
    assert text_of(service.agent("edited").send("hello")) == "v1: hello"


def test_an_agent_that_fails_to_start_gets_its_previous_settings_back(service, folder):
    write_agent(folder, "edited", BROKEN_SERVER, instructions="version two")
    write_agent(folder, "added", BROKEN_SERVER)
    assert service.reload() == "reloaded: failed added, edited"
    assert roster(service) == ["edited", "steady"]
    assert text_of(service.agent("edited").send("hello")) == "v1: hello"
    assert service.get("/health").status_code == 200


def test_an_agent_that_cannot_be_brought_back_shows_in_health_until_it_is_mended(service, folder):
    (folder / "moody.py").write_text("import brain\n\ndef model():\n    return brain.obey\n")
    (folder / "edited.toml").write_text('[agent]\nid = "edited"\n[model]\nfactory = "moody.py:model"\n')
    assert service.reload() == "reloaded: restarted edited"
    working = (folder / "moody.py").read_text()
    (folder / "moody.py").write_text("def model():\n    raise RuntimeError('not today')\n")
    assert service.reload() == "reloaded: failed edited"
    assert service.get("/health").json()["reason"] == "edited: not running"
    (folder / "moody.py").write_text(working)
    assert service.reload() == "reloaded: restarted edited"
    assert service.get("/health").status_code == 200
