"""One `kill -9` while several kinds of work are under way, then a restart."""

from types import SimpleNamespace

import pytest

from tests.support.desk import ORDERS_SERVER, REFUND_TOOL, call, write_agent
from tests.support.process import Process, details_of, text_of, until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crash")
    write_agent(folder, "desk", '[[agents]]\nid = "ledger"\n')
    write_agent(folder, "ledger", ORDERS_SERVER + REFUND_TOOL)
    with Process("supervise", folder, state_dir=folder / "state") as service:
        desk, ledger = service.agent("desk"), service.agent("ledger")
        tasks = {
            "answering": ledger.send(f"stall {folder}/direct", wait=False),
            "delegating": desk.send(call("ask_ledger", request=f"stall {folder}/delegated"), wait=False),
            "refunding": ledger.send(call("refund", path=folder / "effects"), wait=False),
        }
        until(
            lambda: all((folder / name).exists() for name in ("direct.began", "delegated.began", "effects"))
        )
        tasks["just_accepted"] = desk.send("hello", wait=False)
        commands = [" ".join(child.cmdline()) for child in service.descendants()]
        service.kill()
        for name in ("direct", "delegated", "effects.release"):
            (folder / name).touch()
        service.start()
        ids = {name: task["id"] for name, task in tasks.items()}
        yield SimpleNamespace(folder=folder, desk=desk, ledger=ledger, ended_with_it=commands, **ids)


def test_the_temporal_server_and_mcp_servers_end_with_the_process(crash):
    assert any("start-dev" in command for command in crash.ended_with_it)
    assert any("orders.py" in command for command in crash.ended_with_it)


def test_a_task_that_was_only_just_acknowledged_is_answered(crash):
    assert text_of(crash.desk.wait_for(crash.just_accepted)) == "v1: hello"


def test_an_interrupted_answer_is_finished_without_its_first_half_twice(crash):
    [answer] = crash.ledger.wait_for(crash.answering)["artifacts"]
    assert "".join(part["text"] for part in answer["parts"]) == "thinking, done"


def test_an_interrupted_delegation_returns_from_its_one_sub_task(crash):
    task = crash.desk.wait_for(crash.delegating)
    assert "thinking, done" in text_of(task)
    assert [sub_task["state"] for sub_task in details_of(task)["sub_tasks"]] == ["COMPLETED"]


def test_an_interrupted_refund_is_not_repeated_and_its_outcome_is_unknown(crash):
    task = crash.ledger.wait_for(crash.refunding)
    assert details_of(task)["tool_calls"] == [{"name": "refund", "outcome": "unknown"}]
    assert "(unknown)" in text_of(task)
    assert (crash.folder / "effects").read_text() == "refunded\n"
