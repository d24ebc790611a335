"""The official AG-UI client, which checks every event and their order, against the real command."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.interop.counterparts import installed
from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import Process, until


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ag-ui")
    server = '[server]\nprotocols = ["ag-ui"]\ndefault_participant = "guest"\n'
    write_agent(folder, "front", server + '[[agents]]\nid = "middle"\n')
    write_agent(folder, "middle", '[[agents]]\nid = "till"\n')
    write_agent(folder, "till", REFUND_TOOL + 'approve = ["refund"]\n')
    with Process("supervise", folder, state_dir=folder / "state") as service:
        yield service


@pytest.fixture
def run(service):
    command = ["node", Path(__file__).with_name("ag_ui_client.mjs"), f"{service.url}/agents/front/ag-ui"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=installed("ag-ui"), **pipes) as node:

        def run(meanwhile=lambda: None, **line):
            print(json.dumps(line), file=node.stdin, flush=True)
            meanwhile()
            return json.loads(node.stdout.readline())

        yield run
        node.kill()


def test_an_answer_and_a_follow_up_are_one_conversation(service, run):
    run(say="hello")
    seen = run(say="more")

    assert [message["content"] for message in seen["messages"]] == ["hello", "v1: hello", "more", "v1: more"]
    first, second = service.agent("front", participant="guest").call("ListTasks", {"pageSize": 2})["tasks"]
    assert first["contextId"] == second["contextId"]


def test_an_approval_through_two_hops_is_resumed_after_a_crash(service, run, tmp_path):
    effects = tmp_path / "effects"
    (tmp_path / "effects.release").touch()
    asked = run(say=call("ask_middle", request=call("ask_till", request=call("refund", path=effects))))
    (interrupt,) = asked["interrupts"]
    assert (interrupt["reason"], interrupt["metadata"]["tool"]) == ("tool_call", "refund")

    service.kill()
    service.start()
    done = run(resume={"approved": True})

    (made,) = [each for message in done["messages"] for each in message.get("toolCalls", ())]
    (result,) = [message for message in done["messages"] if message["role"] == "tool"]
    assert (made["function"]["name"], made["id"]) == ("ask_middle", interrupt["toolCallId"])
    assert (result["toolCallId"], done["interrupts"]) == (made["id"], [])
    assert "refund made" in done["messages"][-1]["content"]
    assert effects.read_text() == "refunded\n"


def test_a_run_that_a_crash_cut_off_is_run_again_as_the_same_task(service, run, tmp_path):
    def crash():
        until((tmp_path / "go.began").exists)
        service.kill()

    def tasks():
        return service.agent("front", participant="guest").call("ListTasks", {}).get("totalSize", 0)

    before = tasks()
    assert "error" in run(crash, say=f"stall {tmp_path}/go")
    (tmp_path / "go").touch()
    service.start()

    assert run()["messages"][-1]["content"] == "thinking, done"
    assert tasks() == before + 1
