"""A plugin that a file names, in the real process and in the commands that read the file."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.screens.test_messages import CARD, has_card
from tests.support.process import Process, message, run_command, state_of, text_of
from tests.support.providers import Say, fake_provider
from tiny_harness_supervisor.cli import main

pytestmark = pytest.mark.long
AGENT = """
plugins = ["{plugin}"]
[agent]
id = "desk"
commands = ["help"]
[anthropic]
model = "small"
base_url = "{url}"
[tools]
approve = ["balance"]
[o11y]
log_level = "DEBUG"
capture_content = true
trace_file = "state/spans.jsonl"
"""


def write_desk(folder, plugin="guard.py:pii", url="http://127.0.0.1:1"):
    (folder / "state").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("guard.py"), folder)
    (folder / "desk.toml").write_text(AGENT.format(plugin=plugin, url=url))


def test_what_a_screen_removed_is_in_no_store_log_span_or_request(tmp_path):
    turns = [
        Say(f"I see {CARD}.", [("ask_participant", {"question": f"Is it {CARD}?"})], think=True),
        Say(calls=[("balance", {})]),
        Say(f"Done with {CARD}.", think=True),
    ]
    with fake_provider(*turns) as provider:
        write_desk(tmp_path, url=provider.url)
        with Process("supervise", tmp_path, state_dir=tmp_path / "state") as service:
            desk = service.agent("desk")
            parts = [{"text": f"Charge {CARD}."}, {"data": {"card": 4242424242424242}}]
            events = [*desk.stream("SendStreamingMessage", message("", parts=parts, metadata={"card": CARD}))]
            task_id = events[0]["task"]["id"]
            assert "error" in desk.post("SendMessage", message(f"crash {CARD}", taskId=task_id)).json()
            asked = desk.send(f"Yes, {CARD}.", taskId=task_id)
            request_id = asked["status"]["message"]["parts"][1]["data"]["request_id"]
            where = ("--config", tmp_path, "--state-dir", tmp_path / "state", "--participant", "alice")
            assert (
                run_command("approvals", "deny", request_id, "--text", f"Not {CARD}", *where).returncode == 0
            )
            done = desk.wait_for(task_id)
            assert text_of(done) == "Done with [card]."
            assert state_of(desk.send(f"forbidden {CARD}")) == "REJECTED"

            assert text_of(desk.send("/help")) == "- /help: List the commands.\n- /card: Show the card."
            assert text_of(desk.send("/effort max", contextId=done["contextId"])) == "Done with [card]."

            guard = tmp_path / "guard.py"
            guard.write_text(guard.read_text().replace("[card]", "[number]"))
            assert service.reload() == "reloaded: restarted desk"
            guard.write_text("pii = None")
            assert "is not a Plugin" in service.reload()
            assert text_of(desk.send("/card")) == "It is [number]"
            assert service.stop() == 0

    requests = json.dumps([request.body for request in provider.requests])
    assert all(each in requests for each in ("Charge [card].", "Yes, [card].", "Not [card]", "I see [card]."))
    files = {path.name: path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()}
    assert b"Charge [card]." in files["spans.jsonl"] and b"Charge [card]." in files["desk.sqlite3"]
    outputs = {name: content.decode("latin-1") for name, content in files.items()}
    outputs |= {"log": service.stdout + service.stderr, "requests": requests, "replies": str([events, done])}
    assert [name for name, output in outputs.items() if has_card(output)] == []


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def cli(*arguments, code=0):
        with pytest.raises(SystemExit) as exit:
            main([*arguments, "."])
        out, err = capsys.readouterr()
        assert exit.value.code == code, err
        return err if code else out

    return cli


def test_check_and_contract_know_the_plugins_tools_and_hooks(cli, tmp_path):
    write_desk(tmp_path)
    assert cli("check") == "desk.toml: ok (desk)\n"
    [worker] = json.loads(cli("contract"))["workers"]
    assert (worker["tools"], worker["hooks"]) == (
        ["pii.balance"],
        {"on_message": ["pii"], "on_answer": ["pii"]},
    )
    assert "on_answer     pii" in cli("contract", "--brief")


@pytest.mark.parametrize(
    ("plugin", "problem"),
    [
        ("guard.py:mask", "is not a Plugin"),
        ("guard.py:missing", 'defines no "missing"'),
        ("guard.py:two_arguments", "must take one argument"),
        ("guard.py", 'must look like "file.py:name"'),
        ("gard.py:pii", "which is not a file"),
        ("guard", "which is not a folder"),
    ],
)
def test_check_names_a_mistake_in_a_plugin(cli, tmp_path, plugin, problem):
    write_desk(tmp_path, plugin)
    assert problem in cli("check", code=2)
