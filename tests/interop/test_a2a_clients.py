"""Other people's A2A clients, each given the URL that the real command prints."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.interop.counterparts import installed
from tests.support.desk import REFUND_TOOL, call, write_agent
from tests.support.process import PATIENCE, Process, details_of, text_of, until

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def printed_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    write_agent(folder, "desk", REFUND_TOOL + 'approve = ["refund"]\n')
    with Process("supervise", folder, state_dir=folder / "state") as service:
        until(lambda: "Try: " in service.stdout)
        yield service.stdout.split()[1]


@pytest.fixture
def effects(tmp_path):
    (tmp_path / "effects.release").touch()
    return tmp_path / "effects"


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, timeout=PATIENCE, check=True).stdout


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
def test_the_javascript_sdk_sends_streams_and_approves(printed_url, effects, binding):
    arguments = [printed_url, binding, call("refund", path=effects)]
    seen = json.loads(output_of("node", HERE / "js_client.mjs", *arguments, cwd=installed("a2a-js")))

    assert (seen["binding"], text_of(seen["hello"])) == (binding, "v1: hello")
    assert seen["asked"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    assert details_of(seen["approved"])["tool_calls"] == [{"name": "refund", "outcome": "ok"}]
    assert effects.read_text() == "refunded\n"


@pytest.mark.parametrize("mode", ["stream", "block"])
def test_adk_shows_each_answer_once_and_can_approve(printed_url, effects, mode):
    messages = ["hello", f"stall {effects}.release", call("refund", path=effects), "yes"]
    output = output_of(installed("adk") / "bin/python", HERE / "adk_client.py", printed_url, mode, *messages)
    whole, streamed, asked, approved = map(json.loads, output.splitlines())

    assert (whole, streamed) == (["v1: hello"], ["thinking, done"])
    assert ["Approve the call refund" in text for text in asked] == [True]
    assert ["refund made" in text for text in approved] == [True]
    assert effects.read_text() == "refunded\n"
