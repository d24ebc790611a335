"""The terminal chat, driven by Textual's pilot against real agents."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import httpx
import pytest
from textual.widgets import Input

from tests.support.desk import write_agent
from tests.support.files import ACCEPTS, PHOTO, obedient, order
from tests.support.process import run_command
from tests.support.terminal import Terminal
from tests.support.waiting import eventually
from tiny_harness import File
from tiny_harness.testing import ScriptedModel, call, running_agent
from tiny_harness_supervisor.chat import replies
from tiny_harness_supervisor.chat.app import ChatApp
from tiny_harness_supervisor.chat.client import Listed, discover, http_client

pytestmark = pytest.mark.long


class Chat:
    def __init__(self, pilot):
        self.app, self.press = pilot.app, pilot.press

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def request(self):
        """The one that a reply would now be for."""
        return self.app._replies._showing

    async def shows(self, *texts, without=None):
        try:
            await eventually(
                lambda: all(t in self.screen for t in texts) and not (without and without in self.screen)
            )
        except (TimeoutError, AssertionError):
            raise AssertionError(f"{texts} without {without!r} never showed in:\n{self.screen}") from None

    async def say(self, text):
        self.app.query_one(Input).value = text
        await self.press("enter")


@asynccontextmanager
async def chatting(url, agents=None):
    async with http_client("alice", []) as http:
        app = ChatApp(http, url, agents or await discover(http, url))
        async with app.run_test(size=(100, 40), notifications=True) as pilot:
            if not agents:
                await eventually(lambda: str(app.query_one("#heading").content))
            yield Chat(pilot)


def refund(amount: int) -> str:
    """Pay money back."""
    return "paid"


def outcome(request):
    return f"The outcome was {request.messages[-1].outcome}."


def echo(request):
    return "Heard " + " + ".join(message.text for message in request.messages if message.kind == "user")


async def test_calls_and_the_answer_show_as_they_happen_and_text_is_never_markup(start):
    release = anyio.Event()

    async def slowly(request):
        request.emit("Paid [red]in\x1b[2J <b>full</b>")
        await release.wait()
        return "Paid [red]in\x1b[2J <b>full</b>, **today**."

    agent = await start(ScriptedModel(call("refund", amount=5), slowly), tools=[refund])
    async with chatting(agent.url) as chat:
        await chat.say("Refund [bold]me[/oops]")
        await chat.shows(
            "Refund [bold]me[/oops]", "✓ refund: done", "Paid [red]in[2J <b>full</b>", "Cancel task"
        )
        release.set()
        await chat.shows("<b>full</b>, today.", without="Cancel task")


async def test_questions_and_approvals_are_answered_by_keyboard(base_settings, read):
    question = call("ask_participant", question="Which currency?", options=["[CAD]", "EUR"])
    model = ScriptedModel(question, call("refund", amount=5), call("refund", amount=6), outcome)
    settings = {**base_settings, "agent": {"id": "approving"}, "tools": {"approve": ["refund"]}}
    async with running_agent(model, settings, tools=[refund]) as agent, chatting(agent.url) as chat:
        await chat.say("Refund me")
        await chat.shows("Which currency?", "press Tab")
        await chat.press("tab", "enter")
        await chat.shows("> [CAD]", "Deny")
        await chat.press("tab", "tab", "enter")
        await chat.shows("> Denied", "✗ refund: denied")
        await eventually(lambda: chat.request and chat.request.arguments == {"amount": 6})
        read()
        await chat.say("yes")
        await chat.shows("The outcome was ok.", without="Deny")


async def test_a_task_can_be_left_resumed_and_canceled(start):
    async def for_ever(request):
        request.emit("Thinking hard")
        await anyio.sleep_forever()

    agent = await start(ScriptedModel(echo, for_ever, echo))
    async with chatting(agent.url) as chat:
        await chat.say("first")
        await chat.shows("Heard first", without="Cancel task")
        await chat.say("second")
        await chat.shows("Thinking hard")
        await chat.press("ctrl+n")
        await chat.shows(without="Heard first")

        await chat.press("ctrl+o")
        await chat.shows("Conversations", "first", "working")
        await chat.press("enter")
        await chat.shows("Heard first", "Thinking hard", "Cancel task")
        await chat.press("ctrl+x")
        await chat.shows("The task was canceled.")
        await chat.say("third")
        await chat.shows("Heard first + second + third")


async def test_agents_are_picked_and_a_failed_send_keeps_the_text(start):
    one, two = (
        await start(ScriptedModel("From one."), id="one"),
        await start(ScriptedModel("From two."), id="two"),
    )
    async with chatting("", [Listed(name="Uno", path=one.url), Listed(name="Dos", path=two.url)]) as chat:
        await chat.shows("Uno", "Dos")
        await chat.press("down", "enter")
        await chat.shows("Dos", without="Uno")
        await chat.say("hi")
        await chat.shows("From two.")

        await chat.press("ctrl+g")
        await chat.shows("Uno")
        await chat.press("enter")
        await chat.shows("Uno", without="Dos")
        one.harness.begin_stop()
        await chat.say("are you there?")
        await chat.shows("503")
        assert chat.app.query_one(Input).value == "are you there?"


async def test_with_a_config_it_runs_the_agent_and_logs_to_a_file(tmp_path):
    config = write_agent(tmp_path, "desk", '[server]\nbind = "127.0.0.1:0"\n')
    async with Terminal("--config", config, "tui", "--state-dir", tmp_path / "state") as terminal:
        await terminal.shows("Desk")
        terminal.type("hello\r")
        await terminal.shows("v1: hello")
        terminal.type("\x11")
        assert await terminal.exit_code() == 0
    assert "agent stopped" in (tmp_path / "state/desk.log").read_text()
    assert "agent started" not in terminal.screen


def test_it_refuses_to_start_without_a_terminal():
    result = run_command("tui")
    assert result.returncode == 2
    assert "needs a terminal" in result.stderr


async def test_a_wait_for_an_approver_has_no_buttons_and_goes_on_or_is_canceled(start):
    model = ScriptedModel(call("refund", amount=5), outcome, call("refund", amount=6))
    rules = {"approval": [{"tool": "refund", "by": ["sam"]}]}
    agent = await start(model, rules, functions=[refund], server={"details_for": []})
    async with chatting(agent.url) as chat, httpx.AsyncClient(headers={"X-Participant-Id": "sam"}) as sam:
        await chat.say("Refund me")
        await chat.shows("waits for an approver", "Cancel task", without="Deny")
        [approval] = (await sam.get(f"{agent.url}/approvals")).json()["approvals"]
        await sam.post(f"{agent.url}/approvals/{approval['id']}", json={"approved": True})
        await chat.shows("The outcome was ok.", without="waits for an approver")

        await chat.say("Again")
        await chat.shows("waits for an approver")
        await chat.press("ctrl+n", "ctrl+o")
        await chat.shows("waiting for an approver")
        await chat.press("enter")
        await chat.shows("waits for an approver", "Cancel task")
        await chat.press("ctrl+x")
        await chat.shows("The outcome was ok.", without="Cancel task")


async def test_a_file_is_attached_and_one_that_comes_back_is_saved(start, tmp_path):
    def copy(file: File) -> File:
        return File("copy.bin", file.data)

    async def give_path(key, heading, path):
        await chat.press(key)
        await chat.shows(heading)
        chat.app.screen.query_one(Input).value = f"'{path}'"
        await chat.press("enter")

    (tmp_path / "dent.jpg").write_bytes(PHOTO.data)
    async with chatting((await start(obedient(), [copy], agent=ACCEPTS)).url) as chat:
        await give_path("ctrl+t", "File to attach", tmp_path / "dent.jpg")
        await chat.shows("dent.jpg", without="File to attach")
        await chat.say(order("copy", file="dent.jpg"))
        await chat.shows("[file: dent.jpg image/jpeg]", "[file: copy.bin", "Save files")
        await give_path("ctrl+s", "Folder to save", tmp_path / "out")
        await chat.shows("Saved")
    assert (tmp_path / "out" / "copy.bin").read_bytes() == PHOTO.data


async def test_it_follows_a_request_that_is_answered_elsewhere_and_a_stale_yes_is_refused(start):
    question = call("ask_participant", question="Was it broken?")
    model = ScriptedModel(question, call("refund", amount=5), lambda request: request.messages[-1].text)
    agent = await start(model, {"approve": ["refund"]}, functions=[refund])
    async with chatting(agent.url) as chat:
        await chat.say("Refund me")
        await chat.shows("Was it broken?")
        await chat.press(*"yes")
        await agent.send("It was", task_id=model.requests[0].task_id)
        await chat.shows("Deny")

        await chat.press("enter", "enter")
        await chat.shows("no longer open", "Deny")

        await chat.press(*"Kept", "tab", "enter")
        await chat.shows("approved as it stands")
        await chat.press("tab", "tab", "enter")
        await chat.shows("did not approve this call. Kept")


async def test_a_path_answers_a_question_and_words_deny_a_call(start):
    question = call("ask_participant", question="Which folder?")
    model = ScriptedModel(question, call("refund", amount=5), outcome)
    async with chatting((await start(model, {"approve": ["refund"]}, functions=[refund])).url) as chat:
        await chat.say("Refund me")
        await chat.shows("Which folder?")
        await chat.say("/tmp")
        await chat.shows("Deny")
        await chat.say("/tmp is wrong. They kept it")
        await chat.shows("The outcome was denied.")
        await chat.press(*"secret", "ctrl+n")
        await chat.shows(without="secret")
    assert model.requests[1].messages[-1].text == "/tmp"
    assert "They kept it" in model.requests[2].messages[-1].text


@pytest.fixture
def read(monkeypatch):
    """The time for reading a request passes only when this is called."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(replies, "time", clock)
    return lambda: setattr(clock, "now", clock.now + 1)


async def test_a_yes_counts_only_once_its_request_could_be_read(start, read):
    model = ScriptedModel(call("refund", amount=12), call("refund", amount=9000), outcome)
    async with chatting((await start(model, {"approve": ["refund"]}, functions=[refund])).url) as chat:
        await chat.say("Refund me")
        await chat.shows("Deny")
        await chat.say("y")
        await chat.shows("Read this request")
        chat.app.clear_notifications()
        read()
        await chat.say("y")
        await eventually(lambda: chat.request and chat.request.arguments == {"amount": 9000})
        await chat.shows("9000", "Deny", without="Read this request")
        await chat.say("y")
        await chat.shows("Read this request")
        await chat.say("no")
        await chat.shows("The outcome was denied.")


@pytest.mark.parametrize("keys", [[*"yes", "enter"], ["tab", "enter"]], ids=["typed", "pressed"])
async def test_a_yes_does_not_approve_what_is_out_of_view(start, read, keys):
    model = ScriptedModel("A line.\n\n" * 60, call("refund", amount=4321), outcome)
    agent = await start(model, {"approve": ["refund"]}, functions=[refund])
    async with chatting(agent.url) as chat:
        await chat.say("Talk")
        await chat.shows("A line.")
        await eventually(lambda: chat.app._current is None)
        await chat.say("Refund me")
        await chat.shows("4321", "Deny", "press Tab")
        await chat.press("pageup")
        await chat.shows("Deny", without="4321")
        read()

        await chat.press(*keys)

        await chat.shows("Read this request", "4321")
        assert len(await agent.approvals(participant="alice")) == 1
        read()
        await chat.press(*keys)
        await chat.shows("The outcome was ok.")


@pytest.mark.parametrize("scrolls", [[], ["pageup"], ["pageup"] * 9], ids=len)
async def test_a_tall_request_is_approved_once_its_start_and_its_end_have_shown(start, read, scrolls):
    def write(amount: int, text: str) -> str:
        """Write a letter."""
        return "sent"

    model = ScriptedModel(call("write", amount=98765, text="word " * 2000 + "Farewell"), outcome)
    async with chatting((await start(model, {"approve": ["write"]}, functions=[write])).url) as chat:
        await chat.say("Write")
        await chat.shows("Farewell", "Deny", "press Tab")
        await chat.press(*scrolls)
        for shown in (["Read this request", "98765"], ['Farewell"}?'], ["The outcome was ok."]):
            assert len(model.requests) == 1
            read()
            await chat.say("yes")
            await chat.shows(*shown)
            assert chat.screen.count("Nothing was sent") <= 1
