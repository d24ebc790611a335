"""The terminal chat."""

import re
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import ClassVar

import anyio.to_thread
import httpx
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Button, Footer, Input, Static

from tiny_harness import wire
from tiny_harness.errors import HarnessError
from tiny_harness.task.files import File
from tiny_harness.task.requests import NO_REQUEST, Request, Response
from tiny_harness_supervisor.chat.client import Listed, RemoteAgent, is_ours, new_message
from tiny_harness_supervisor.chat.files import make_folder, read_file
from tiny_harness_supervisor.chat.replies import NotSent, Replies
from tiny_harness_supervisor.chat.turn import ChatTurn
from tiny_harness_supervisor.chat.widgets import Choice, Choices, PathPrompt, Picker, TurnView, plain
from tiny_harness_supervisor.cli.terminal import printable

_COMMAND = re.compile(r"/[\w-]+(\s|$)")


class ChatApp(App[None]):
    """Leaving a conversation, or the app, only stops following its tasks. They go on."""

    TITLE = "tiny-harness"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "Input, OptionList"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+g", "pick_agent", "Agents"),
        Binding("ctrl+n", "new_conversation", "New"),
        Binding("ctrl+o", "resume", "Resume"),
        Binding("ctrl+t", "attach", "Attach"),
        Binding("ctrl+s", "save_files", "Save files"),
        Binding("ctrl+x", "cancel_task", "Cancel task", priority=True),
        Binding("pageup", "scroll_chat(-1)", "Scroll", key_display="pgup", priority=True),
        Binding("pagedown", "scroll_chat(1)", show=False, priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
    ]

    def __init__(self, http: httpx.AsyncClient, url: str, agents: Sequence[Listed]) -> None:
        super().__init__()
        self._http, self._url, self._agents = http, url, agents
        self._agent: RemoteAgent | None = None
        self._views: dict[ChatTurn, TurnView] = {}
        self._unconfirmed = False
        self._replies = Replies()
        self._attached: list[File] = []
        self._heading, self._choices = Static(id="heading"), Choices()
        self._turns = VerticalScroll(id="turns", can_focus=False)
        self._input = Input(placeholder="Message", select_on_focus=False)

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._turns, self._choices, self._input, Footer())

    def on_mount(self) -> None:
        self.action_pick_agent()

    @property
    def _current(self) -> ChatTurn | None:
        """The task that the next message goes to, if one is still open."""
        return next((turn for turn in reversed(self._views) if turn.task.id and not turn.ended), None)

    @property
    def _request(self) -> Request | None:
        return turn.request if (turn := self._current) else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if isinstance(self.screen, Picker | PathPrompt):
            return action == "quit"
        if action == "pick_agent":
            return len(self._agents) > 1 or self._agent is None
        if action == "save_files":
            return any(turn.files for turn in self._views)
        return action != "cancel_task" or self._current is not None

    def action_pick_agent(self) -> None:
        async def pick() -> None:
            rows = [(agent.name, agent.description) for agent in self._agents]
            index = await self.push_screen_wait(Picker("Agents", rows)) if len(rows) > 1 else 0
            listed = self._agents[0] if index is None else self._agents[index]
            if index is not None or self._agent is None:
                self._agent = await RemoteAgent.at(self._http, self._url + listed.path)
                await self._open([])
                self._heading.update(
                    Text.assemble(plain(listed.name, "bold"), "  ", plain(listed.description, "dim"))
                )

        self._start(pick)

    async def action_new_conversation(self) -> None:
        await self._open([])

    def action_resume(self) -> None:
        async def resume(agent: RemoteAgent) -> None:
            conversations: dict[str, list[ChatTurn]] = {}
            for turn in await agent.recent():
                conversations.setdefault(turn.task.context_id, []).append(turn)
            if not conversations:
                raise HarnessError("You have no conversations with this agent yet.")
            rows = [_summary(turns) for turns in conversations.values()]
            if (index := await self.push_screen_wait(Picker("Conversations", rows))) is not None:
                await self._open(await agent.conversation(list(conversations)[index]))
                if turn := self._current:
                    self._start(lambda: agent.keep_current(turn, self._show), turn)

        if agent := self._agent:
            self._start(lambda: resume(agent))

    def action_cancel_task(self) -> None:
        async def cancel(agent: RemoteAgent, turn: ChatTurn) -> None:
            await agent.cancel(turn)
            self._start(lambda: self._show(turn), turn)

        if (agent := self._agent) and (turn := self._current):
            self._start(lambda: cancel(agent, turn))

    def action_attach(self) -> None:
        async def attach() -> None:
            if path := await self.push_screen_wait(PathPrompt("File to attach")):
                self._show_attached([*self._attached, await anyio.to_thread.run_sync(read_file, Path(path))])

        self._start(attach)

    def action_save_files(self) -> None:
        async def save(agent: RemoteAgent, turn: ChatTurn) -> None:
            if path := await self.push_screen_wait(PathPrompt("Folder to save the latest files in", ".")):
                folder = await anyio.to_thread.run_sync(make_folder, Path(path))
                for saved in await agent.save_files(turn, folder):
                    self.notify(printable(f"Saved {saved}"), markup=False)

        if (agent := self._agent) and (turn := next((t for t in reversed(self._views) if t.files), None)):
            self._start(lambda: save(agent, turn))

    def _show_attached(self, files: list[File]) -> None:
        self._attached = files
        self._input.border_title = plain(", ".join(file.name for file in files))

    def action_scroll_chat(self, pages: int) -> None:
        (self._turns.scroll_page_down if pages > 0 else self._turns.scroll_page_up)(animate=False)

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input is self._input:
            self._replies.note_draft(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        text = event.value.strip()
        if _COMMAND.match(text) and not self._request:
            self._send(text, None, typed=text)
        elif text or self._attached:
            self._reply(lambda: self._replies.typed(text))

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if isinstance(button := event.button, Choice):
            self._reply(lambda: self._replies.pressed(button.response, self._input.value.strip()))
            self._input.focus()

    def _reply(self, read: Callable[[], str | Response]) -> None:
        typed = self._input.value.strip()
        if (turn := self._current) and turn.request and self._views[turn].reveal_request(self._turns):
            self._replies.begin_reading()
        try:
            reply = read()
        except NotSent as refusal:
            self.clear_notifications()  # Stacked, they would cover the request.
            self.notify(str(refusal), severity="warning", timeout=15)
            if refusal.was_yes:
                self._input.value = ""  # Or a second Enter would approve.
        else:
            is_option = isinstance(reply, Response) and reply.approved is None and reply.text != typed
            self._send(reply, self._current, typed="" if is_option else typed)

    def _send(self, content: str | Response, open_turn: ChatTurn | None, typed: str = "") -> None:
        """What was typed stays in the input until the agent has accepted it."""
        if not (agent := self._agent) or self._unconfirmed:
            return
        turn = open_turn or ChatTurn()
        context_id = next((earlier.task.context_id for earlier in self._views), "")
        files = self._attached if isinstance(content, str) or content.approved is None else []
        message = new_message(content, context_id=context_id, task_id=turn.task.id, files=files)
        if open_turn and content and isinstance(content, str) and is_ours(agent.card):
            message.parts.append(wire.data_part(NO_REQUEST))
        self._unconfirmed, accepted = True, False

        async def on_change(turn: ChatTurn) -> None:
            nonlocal accepted
            if not accepted:
                self._unconfirmed, accepted = False, True
                self._show_attached([file for file in self._attached if file not in files])
                if typed:
                    self._input.value = self._input.value.lstrip().removeprefix(typed).lstrip()
                self._turns.anchor()
            if not turn.task.history:  # Not every agent keeps one.
                turn.task.history.append(message)
            await self._show(turn)

        async def send() -> None:
            try:
                await agent.send(message, turn, on_change)
            except HarnessError:
                if turn.task.id and not accepted:  # This send has replaced the stream that followed the task.
                    self._start(lambda: agent.keep_current(turn, self._show), turn)
                raise
            finally:
                self._unconfirmed &= accepted
            await agent.keep_current(turn, self._show)

        self._start(send, turn)

    async def _open(self, turns: Sequence[ChatTurn]) -> None:
        for worker in self.workers:
            if worker.group.startswith("turn"):
                worker.cancel()
        self._input.value = ""
        self._views.clear()
        self._replies = Replies()
        self._show_attached([])
        await self._turns.remove_children()
        await self._choices.show(None)
        self._input.placeholder = "Message"
        self._turns.anchor()
        for turn in turns:
            await self._show(turn)

    async def _show(self, turn: ChatTurn) -> None:
        if turn not in self._views:
            self._views[turn] = TurnView(turn)
            await self._turns.mount(self._views[turn])
        await self._views[turn].show()
        current = self._current
        self._replies.show(self._request)
        await self._choices.show(self._request)
        hint = "Reply, or press Tab to choose" if self._choices.children else "Reply"
        self._input.placeholder = hint if current and current.needs_reply else "Message"
        self.refresh_bindings()

    def _start(self, job: Callable[[], Awaitable[None]], turn: ChatTurn | None = None) -> None:
        """A turn has one job at a time, since two streams would each append the same text."""

        async def reporting() -> None:
            try:
                await job()
            except HarnessError as error:
                self.notify(printable(str(error)), severity="error", timeout=15, markup=False)

        self.run_worker(reporting, group=f"turn {id(turn)}" if turn else "app", exclusive=turn is not None)


def _summary(newest_first: Sequence[ChatTurn]) -> tuple[str, str]:
    last = newest_first[0]
    when = datetime.fromtimestamp(last.task.status.timestamp.seconds).strftime("%d %b %H:%M")
    if any(turn.needs_reply for turn in newest_first):
        state = "needs your reply"
    elif waiting := next((turn.waiting for turn in newest_first if turn.waiting), None):
        state = "waiting for an approver" if waiting.reason == "approval" else "waiting"
    else:
        state = last.state.lower()
    return " ".join(newest_first[-1].goal.split()), f"{when}, {state}"
