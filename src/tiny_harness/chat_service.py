"""The task service as a chat client needs it: it names a conversation, and takes one turn at a time.

A turn is a message and all that follows, until the task ends, asks or begins a long wait. Whatever changes a
task goes through the task service, and every lookup is limited to the participant's own tasks.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from uuid import uuid4

from tiny_harness.agent.screens.screen import WITHHELD, Refused, Screen, Screening
from tiny_harness.agent.tools.results import from_untrusted
from tiny_harness.config import Settings
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store
from tiny_harness.store.turns import ChatTurn
from tiny_harness.task.budget import Lineage
from tiny_harness.task.calls import Call
from tiny_harness.task.decisions import AlreadyDecided, too_late, verdict_of
from tiny_harness.task.events import FileAdded, Status, TextStreamed
from tiny_harness.task.people import Participant
from tiny_harness.task.privacy import sees_details
from tiny_harness.task.progress import MAX_CALLS
from tiny_harness.task.requests import UNKNOWN_REQUEST, Incoming
from tiny_harness.task.snapshot import Snapshot
from tiny_harness.task.speech import MessageEnd, Speech, Words
from tiny_harness.task.states import State
from tiny_harness.task.task import ANONYMOUS, Task
from tiny_harness.task.transcript import JsonObject, Reply, ToolResult, Usage
from tiny_harness.task_service import Envelope, TaskEnded, TaskService
from tiny_harness.telemetry.spans import TraceIds


class Stopping(Exception):
    """The agent stops before the turn is over. The task goes on when it is back."""


@dataclass(frozen=True)
class Sent:
    task: Task
    notice: str = ""
    """Why a reply changed nothing, or how the task before this one ended unseen."""


@dataclass(frozen=True)
class Pause:
    """The end of a turn. Unless the task has completed, the status's text has not come as `Words`."""

    task: Task
    status: Status
    usage: Usage | None
    """Of the whole task once it has ended, for those who may see it."""


@dataclass(frozen=True)
class ShownCall:
    call: Call
    arguments: str
    result: str | None


async def _screened(screen: Screen, task: Task, shown: ShownCall) -> ShownCall:
    """A call is stored as it ran, so it is screened when it is read."""
    screening, arguments, result = Screening(screen, task.user), "{}", shown.result and WITHHELD
    with suppress(Refused):
        arguments = await screening.json(shown.arguments)
    with suppress(Refused):
        result = shown.result and await screening.json(shown.result)
    return ShownCall(shown.call, arguments, result)


def is_paused(status: Status) -> bool:
    return status.state.settled or bool(status.waiting and status.waiting.is_long)


class ChatService:
    """One participant's chats with one agent."""

    def __init__(
        self, settings: Settings, tasks: TaskService, store: Store, participant: Participant | None
    ) -> None:
        self._tasks, self._store, self._participant = tasks, store, participant
        self._reporter = participant.id if participant else ANONYMOUS
        self._has_details = sees_details(settings.server, participant)

    async def task(self, task_id: str | None) -> Task | None:
        """Their own task. An operator does not chat in other people's, nor a trusted agent in its users'."""
        with suppress(UnknownTask):
            if task_id and (task := await self._tasks.get(self._participant, task_id)):
                return task if task.reporter == task.user_id == self._reporter else None
        return None

    async def latest(self, context_id: str) -> Task | None:
        return await self.task(await self._store.conversations.latest(self._reporter, context_id))

    async def task_with(self, message_id: str) -> Task | None:
        """The task that has taken this message. Anonymous callers cannot be told apart, so they find none."""
        return await self.task(self._participant and await self._store.task_with(self._reporter, message_id))

    async def send(
        self, message_id: str, message: Incoming, context_id: str, after: Task | None, trace: TraceIds
    ) -> Sent:
        """Give a message to the task `after` if that is unfinished, and otherwise to a new one.

        It answers no request, and is dropped if one is showing, as its sender is then shown that.
        A message counts once for its id, whichever task took it.
        """
        if task := await self.task_with(message_id):
            return Sent(task)
        if after and not after.state.terminal:
            with suppress(TaskEnded):
                return Sent(await self._reply(message_id, message, after, UNKNOWN_REQUEST))
        sent = Envelope(self._participant, str(uuid4()), message_id, context_id)
        return Sent(await self._tasks.open(sent, message, Lineage(), trace))

    async def respond(
        self, message_id: str, message: Incoming, task: Task, request_id: str, form: JsonObject | None = None
    ) -> Sent:
        """Reply to that request, and to no other. `form` is the reply, if it came as data."""
        try:
            reply = {**(form or {}), "request_id": request_id}
            return Sent(await self._reply(message_id, message, task, reply, is_form=form is not None))
        except (TaskEnded, AlreadyDecided):
            task = await self._tasks.get(self._participant, task.id)
            return Sent(task, too_late(verdict_of(task, request_id) or "withdrawn"))

    async def follow(self, task: Task) -> AsyncGenerator[Words | MessageEnd | Status | Pause]:
        """The rest of the turn, of which the last item is a Pause. Raises Stopping or UnknownTask."""
        speech = Speech()
        async with aclosing(self._tasks.follow(self._participant, task, is_paused, history=0)) as events:
            async for event in events:
                if isinstance(event, FileAdded):  # The Pause has them all.
                    continue
                if isinstance(event, TextStreamed):
                    for part in speech.stream(event):
                        yield part
                    continue
                status = event.task.status if isinstance(event, Snapshot) else event.status
                is_said = status.spoken or status.state is State.COMPLETED
                if is_said or is_paused(status):
                    for part in speech.finish(status.text if is_said else ""):
                        yield part
                yield status
                if is_paused(status):
                    task = await self._tasks.get(self._participant, task.id)
                    is_counted = status.state.terminal and self._has_details
                    yield Pause(task, status, task.usage if is_counted else None)
                    return
                if isinstance(event, Snapshot):
                    for part in speech.stream(TextStreamed(task.seq, event.text, append=False)):
                        yield part
        await self._tasks.get(self._participant, task.id)  # It may have been purged.
        raise Stopping

    async def after(self, pause: Pause) -> Task:
        """The task once its status has changed, or the agent stops."""
        events = self._tasks.follow(
            self._participant, pause.task, lambda s: s.seq > pause.status.seq, history=0
        )
        async with aclosing(events):
            async for _ in events:
                pass
        return await self._tasks.get(self._participant, pause.task.id)

    async def ending(self, task: Task) -> str:
        """Its answer, or why it has none. Nothing if it has not ended."""
        task = await self._tasks.get(self._participant, task.id)
        status = (await self._tasks.snapshot(self._participant, task, history=0)).task.status
        return status.text if status.state.terminal else ""

    async def cancel(self, task: Task) -> None:
        with suppress(TaskEnded):
            await self._tasks.cancel(self._participant, task.id)

    async def calls(self, task_id: str, first: int) -> list[ShownCall]:
        """The task's calls from that number on, for those who may see its details."""
        if not (self._has_details and (task := await self.task(task_id)) and first < task.call_count):
            return []
        calls = [task.calls[number] for number in range(first, task.call_count)]
        entries = await self._store.conversations.entries(task.id, calls[0].position - MAX_CALLS)
        # The places of a reply's results come right after it.
        arguments = {
            position: made.arguments
            for at, entry in entries.items()
            if isinstance(entry, Reply)
            for position, made in enumerate(entry.calls, at + 1)
        }
        results = {
            at: from_untrusted(entry.text) for at, entry in entries.items() if isinstance(entry, ToolResult)
        }
        shown = [
            ShownCall(
                c, arguments.get(c.position, "{}"), results.get(c.position) if c.entry.outcome else None
            )
            for c in calls
        ]
        screen = self._tasks.on_answer
        return [await _screened(screen, task, each) for each in shown] if screen else shown

    async def turn(self, **match: str) -> ChatTurn | None:
        """Their newest turn with those fields. An anonymous caller has to name a context that we made."""
        if self._participant or ("context" in match and await self.latest(match["context"])):
            return await self._store.turns.newest(self._reporter, **match)
        return None

    async def note(self, turn: ChatTurn) -> None:
        await self._store.turns.add(self._reporter, turn)

    async def _reply(
        self, message_id: str, message: Incoming, task: Task, reply: JsonObject, *, is_form: bool = False
    ) -> Task:
        sent = Envelope(self._participant, task.id, message_id, in_any_task=self._participant is not None)
        return await self._tasks.reply(
            sent, replace(message, reply=reply, beside="" if is_form else message.text)
        )
