import getpass
import io
import json
import os
import pty
import re
import select
import shlex
import signal
import socket
import sys
from types import SimpleNamespace

import anyio
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.support.bank import bank
from tests.support.files import ACCEPTS, PHOTO, obedient, order
from tests.support.hosts import hosting
from tests.support.process import PATIENCE
from tests.support.terminal import Terminal
from tiny_harness import File, Reply
from tiny_harness.testing import ScriptedModel, call, running_agent
from tiny_harness_supervisor.chat.replies import READING_SECONDS
from tiny_harness_supervisor.cli import main
from tiny_harness_supervisor.cli import send as send_command


@pytest.fixture
def send(capsys, monkeypatch):
    """Runs the command with no terminal. Returns (exit code, stdout, stderr)."""

    def run(arguments):
        with pytest.raises(SystemExit) as exit:
            main(["send", *arguments])
        return exit.value.code

    async def send(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return await anyio.to_thread.run_sync(run, arguments), *capsys.readouterr()

    return send


def lookup() -> str:
    """Look the order up."""
    return "shipped"


def echo(request):
    return " | ".join(message.text for message in request.messages if message.kind == "user")


def last_result(request):
    return f"Result: {request.messages[-1].outcome} {request.messages[-1].text}"


async def test_a_pipe_gets_exactly_the_answer_and_stderr_the_progress(start, send):
    agent = await start(
        ScriptedModel(["Let me look.", call("lookup")], "It has **shipped**."), tools=[lookup]
    )

    code, out, err = await send(agent.url, "Where is it?")

    assert (code, out) == (0, "It has **shipped**.\n")
    assert "Let me look." in err
    assert "lookup: done" in err


async def test_stdin_json_and_context(start, send):
    agent = await start(ScriptedModel(echo))

    code, out, _ = await send(f"{agent.url}/", "-", "--json", stdin="\ufeffcafé\r\nau lait\r\n".encode())
    task = json.loads(out)
    assert (code, task["status"]["state"]) == (0, "TASK_STATE_COMPLETED")
    assert task["metadata"]["tiny-harness/task"]["participants"][0]["id"] == getpass.getuser()

    card = f"{agent.url}/.well-known/agent-card.json"
    assert (await send(card, "more", "--context", task["contextId"]))[1] == "café\nau lait | more\n"


async def test_control_characters_are_removed_and_json_escapes_them(start, send):
    text = "a\x1b[2J\x9b\x07\u202eb\r\n\tc"
    agent = await start(ScriptedModel([text, call("lookup")], text), tools=[lookup])

    _, out, err = await send(agent.url, "hi")
    assert out == "a[2Jb\n\tc\n"
    assert out in err

    _, out, _ = await send(agent.url, "hi", "--json")
    assert out.replace("\n", "").isprintable()
    assert json.loads(out)["status"]["message"]["parts"][0]["text"] == text


async def test_a_failed_task_exits_1_with_nothing_on_stdout(start, send):
    agent = await start(ScriptedModel(Reply("Half an ans", stop="cut_off")))

    code, out, err = await send(agent.url, "hi")

    assert (code, out) == (1, "")
    assert "ended FAILED" in err


async def test_without_a_terminal_a_question_exits_3_with_a_command_that_replies(start, send):
    agent = await start(ScriptedModel(call("ask_participant", question="Which order?"), last_result))

    code, out, err = await send(agent.url, "Refund it", "--participant", "alice b")
    assert (code, out) == (3, "")
    assert "Which order?" in err

    *arguments, _ = shlex.split(err.partition("tiny-harness send ")[2])
    code, out, _ = await send(*arguments, "48213")
    assert code == 0
    assert "48213" in out

    code, _, err = await send(agent.url, "yes", "--task", arguments[-1], "--participant", "bob")
    assert code == 1
    assert "not found" in err.lower()


async def test_the_command_that_replies_approves_only_the_call_that_was_shown(start, send):
    model = ScriptedModel([call("lookup"), call("lookup")], "Both were looked up.")
    agent = await start(model, tools={"approve": ["lookup"]}, functions=[lookup])
    _, _, err = await send(agent.url, "Look twice")
    *arguments, _ = shlex.split(err.partition("tiny-harness send ")[2])

    assert (await send(*arguments, "yes"))[0] == 3
    code, out, err = await send(*arguments, "yes")

    assert (code, out) == (3, "")
    assert "already approved" in err


async def test_a_terminal_is_prompted_and_sees_the_answer_stream(base_settings):
    release = anyio.Event()

    async def slowly(request):
        request.emit("It has")
        await release.wait()
        return "It has shipped."

    model = ScriptedModel(call("ask_participant", question="Which order?"), call("lookup"), slowly)
    settings = {**base_settings, "agent": {"id": "prompting"}, "tools": {"approve": ["lookup"]}}
    async with (
        running_agent(model, settings, tools=[lookup]) as agent,
        Terminal("send", agent.url, "Where?") as terminal,
    ):
        await terminal.shows("Which order?\r\n> ")
        terminal.type("48213\n")
        await terminal.shows("Approve? [yes/no]")
        terminal.type("perhaps\n")
        await terminal.shows("Approve? [yes/no]", times=2)
        terminal.type("y\n")
        await terminal.shows("It has")
        release.set()

        assert await terminal.exit_code() == 0
    assert terminal.screen.count("It has") == 1
    assert "It has shipped.\r\n" in terminal.screen
    assert "48213" in model.requests[1].messages[-1].text
    assert model.requests[2].messages[-1].outcome == "ok"


async def test_a_yes_that_is_typed_before_its_request_can_be_read_is_dropped(start, monkeypatch):
    refund, paid = bank()
    model = ScriptedModel(call("refund", amount=5), call("refund", amount=9000), "Done.")
    agent = await start(model, {"approve": ["refund"]}, functions=[refund])
    keyboard, line = pty.openpty()
    replies = iter([b"y\n", b"no\n"])

    def type_too_soon(seconds):
        os.write(keyboard, b"y\n")
        assert select.select([line], [], [], PATIENCE)[0]
        too_soon.append(seconds)

    class Screen(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if text.startswith("Approve?"):
                os.write(keyboard, next(replies))
            return super().write(text)

    too_soon = []
    with open(line) as stdin, open(keyboard), monkeypatch.context() as patch:  # noqa: ASYNC230
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stderr", Screen())
        patch.setattr(send_command, "time", SimpleNamespace(sleep=type_too_soon))
        with pytest.raises(SystemExit, match="0"):
            await anyio.to_thread.run_sync(main, ["send", agent.url, "Refund me"])
    assert (too_soon, [amount for amount, _ in paid]) == ([READING_SECONDS] * 2, [5])


async def test_ctrl_c_leaves_the_task_running(start):
    agent = await start(ScriptedModel(call("ask_participant", question="Which order?")))
    async with Terminal("send", agent.url, "hi", "--participant", "alice") as terminal:
        await terminal.shows("> ")
        terminal.process.send_signal(signal.SIGINT)
        assert await terminal.exit_code() == 130
    task_id = re.search(r"Task (\S+) goes on", terminal.screen)[1]
    assert (await agent.get(task_id)).state == "INPUT_REQUIRED"


async def test_it_follows_a_task_through_a_restart_and_drops_the_retracted_text(start, send):
    began = anyio.Event()

    async def cut_short(request):
        request.emit("First try")
        began.set()
        await anyio.sleep_forever()

    agent = await start(ScriptedModel(cut_short))

    async def restart():
        await began.wait()
        await agent.stop()
        await start(ScriptedModel("Second try."), server={"bind": agent.url.removeprefix("http://")})

    async with anyio.create_task_group() as group:
        group.start_soon(restart)
        code, out, _ = await send(agent.url, "hi")

    assert (code, out) == (0, "Second try.\n")


def foreign_agent(*results):
    """An A2A agent that does not stream, wants a token, and gives these JSON-RPC results in turn."""
    remaining = list(results)

    def make_app(url):
        interface = {"url": f"{url}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}

        async def card(request):
            return JSONResponse({"name": "Other", "supportedInterfaces": [interface]})

        async def rpc(request):
            if request.headers.get("Authorization") != "Bearer a:b":
                return JSONResponse({"detail": "Log in first."}, 401)
            return JSONResponse(
                {"jsonrpc": "2.0", "id": (await request.json())["id"], "result": remaining.pop(0)}
            )

        return Starlette(
            routes=[Route("/.well-known/agent-card.json", card), Route("/rpc", rpc, methods=["POST"])]
        )

    return hosting(make_app)


async def test_it_talks_to_other_agents_that_answer_at_once_or_must_be_polled(send):
    message = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "At once."}]}
    working = {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}
    artifact = {"artifactId": "a", "parts": [{"text": "In time."}]}
    done = {"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [artifact]}
    token = ["--header", "Authorization: Bearer a:b"]

    async with foreign_agent({"message": message}, {"task": working}, working, done) as url:
        assert await send(url, "hi", *token) == (0, "At once.\n", "")
        assert await send(url, "hi", *token) == (0, "In time.\n", "")
        code, _, err = await send(url, "hi")
        assert (code, "401" in err, "Log in first" in err, "--header" in err) == (1, True, True, True)
        assert "Bearer $TOKEN" in err
        assert "There is no agent at" in (await send(f"{url}/nobody", "hi"))[2]


async def test_a_service_with_several_agents_lists_their_urls(send):
    listing = JSONResponse({"agents": [{"name": name, "path": f"/agents/{name}"} for name in "ab"]})
    async with hosting(lambda url: Starlette(routes=[Route("/agents", listing)])) as url:
        code, _, err = await send(url, "hi")
    assert code == 2
    assert f"{url}/agents/a, {url}/agents/b" in err


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "cause"),
    [
        (["URL", "hi"], b"", 1, "Cannot reach"),
        (["front-desk", "hi"], b"", 2, "not an HTTP URL"),
        (["URL", "-"], b" \n", 2, "empty"),
        (["URL", "-"], b"caf\xe9", 2, "not UTF-8"),
        (["URL", "hi", "--header", "no colon"], b"", 2, "Name: value"),
        (["URL", "hi", "--participant", "zo\n"], b"", 2, "unprintable"),
    ],
)
async def test_a_mistake_gets_one_clear_line(send, arguments, stdin, code, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = await send(*(url if word == "URL" else word for word in arguments), stdin=stdin)
    assert result[:2] == (code, "")
    assert cause in result[2]
    assert result[2].count("\n") == 1


async def test_a_wait_for_an_approver_exits_3_and_says_how_to_look_again(start, send):
    rules = {"approval": [{"tool": "lookup", "by": ["sam"]}]}
    agent = await start(ScriptedModel(call("lookup")), rules, functions=[lookup], server={"details_for": []})

    code, out, err = await send(agent.url, "Look", "--participant", "alice", "--header", "X-Key: hush")
    assert (code, out) == (3, "")
    assert err.count("waits for an approver") == 1
    assert f"tiny-harness tui --url {agent.url} --participant alice" in err and "hush" not in err

    task_id = re.search(r"look at task (\S+)", err)[1]
    code, out, err = await send(agent.url, "yes", "--participant", "alice", "--task", task_id, "--json")
    assert (code, json.loads(out)["status"]["state"]) == (3, "TASK_STATE_AUTH_REQUIRED")
    assert "Only an approver can decide" in err


@pytest.mark.parametrize(
    ("made", "words"),
    [
        (call("sleep", seconds=3600, reason="The parcel is due."), r"sleeps until \d{4}.*The parcel is due"),
        (call("lookup"), r"an answer from outside \(lookup\), until \d{4}"),
    ],
    ids=["sleep", "callback"],
)
async def test_a_long_wait_is_printed_and_exits_3(start, send, made, words):
    tools = {"builtin": ["sleep"], "deferred": {"lookup": "7d"}}
    agent = await start(ScriptedModel(made), tools, functions=[lookup])

    code, out, err = await send(agent.url, "Look", "--participant", "alice")

    assert (code, out, len(re.findall(words, err))) == (3, "", 1)
    assert (await agent.get(re.search(r"look at task (\S+)", err)[1])).state == "WORKING"


async def test_it_sits_through_a_short_sleep_and_a_short_wait_for_a_callback(start, send):
    model = ScriptedModel(call("sleep", seconds=0.5, reason="Soon."), call("lookup"), "No news.")
    agent = await start(model, {"builtin": ["sleep"], "deferred": {"lookup": 1}}, functions=[lookup])

    code, out, err = await send(agent.url, "Look")

    assert (code, out) == (0, "No news.\n")
    assert "sleeps until" in err and "an answer from outside" in err


async def test_files_are_attached_and_saved_without_overwriting(start, send, tmp_path):
    def copy(file: File) -> list[File]:
        return [File("../out.bin", file.data), File("out.bin", b"second")]

    agent = await start(obedient(), [copy], agent=ACCEPTS)
    (tmp_path / "dent.jpg").write_bytes(PHOTO.data)
    words = [agent.url, order("copy", file="dent.jpg"), "--file", str(tmp_path / "dent.jpg")]

    code, _, err = await send(*words, "--save-to", str(tmp_path / "new" / "folder"))
    saved = {path.name: path.read_bytes() for path in (tmp_path / "new" / "folder").iterdir()}
    assert (code, saved, err.count("Saved ")) == (0, {"out.bin": PHOTO.data, "out (2).bin": b"second"}, 2)
    assert f"File: out.bin {agent.url}/tasks/" in (await send(*words))[2]
    assert (await send(agent.url, *words[2:]))[:2] == (0, "Seen.\n")
    for mistake, cause in [("--file", "Cannot attach"), ("--save-to", "Cannot save to")]:
        code, _, err = await send(*words, mistake, str(tmp_path / "dent.jpg" / "no"))
        assert (code, cause in err) == (2, True)
