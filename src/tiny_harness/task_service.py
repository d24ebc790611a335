"""What a caller can do with an agent's tasks, whatever protocol it speaks. It knows no wire format.

Isolation is enforced here, once: a task that is somebody else's raises UnknownTask, as a missing one does.
"""

import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from typing import Literal
from uuid import uuid4

import anyio

from tiny_harness import approval_service
from tiny_harness.agent.builtins import SLEEP
from tiny_harness.agent.screens.messages import refused_message, screened_message
from tiny_harness.agent.screens.screen import Refused, Screen, Screening
from tiny_harness.config import Settings
from tiny_harness.config.values import is_valid_id
from tiny_harness.durable.dispatcher import Dispatcher
from tiny_harness.store.approvals import Page
from tiny_harness.store.files import UnknownFile
from tiny_harness.store.queries import Filter, Listing
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store
from tiny_harness.store.watch import Watch
from tiny_harness.store.webhooks import Webhook
from tiny_harness.task.approvals import Decision
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.budget import Budget, Lineage
from tiny_harness.task.callbacks import take_answer
from tiny_harness.task.events import FileAdded, Status, StatusChanged, TextStreamed, Update
from tiny_harness.task.files import Attachment, is_among_types
from tiny_harness.task.messages import receive
from tiny_harness.task.people import Participant, is_among
from tiny_harness.task.privacy import plain_event, plain_snapshot, sees_details
from tiny_harness.task.requests import Incoming
from tiny_harness.task.snapshot import MAX_WEIGHT, Snapshot
from tiny_harness.task.states import Overtaken, State
from tiny_harness.task.task import ANONYMOUS, Conversation, Task
from tiny_harness.telemetry.metrics import open_stream
from tiny_harness.telemetry.spans import TraceIds


class NoParticipant(Exception):
    pass


class NotACaller(Exception):
    pass


class WrongContext(Exception):
    pass


class NotAccepted(Exception):
    """A file of a type that the agent does not take. The text is for its sender."""


class TaskEnded(Exception):
    def __init__(self, state: State) -> None:
        self.state = state


@dataclass(frozen=True)
class Envelope:
    """Who sends a message, and to which task. It counts once for each `message_id`."""

    participant: Participant | None
    task_id: str
    """For a message that opens a task, a new random one."""
    message_id: str
    context_id: str = ""
    webhook: Webhook | None = None
    user: Participant | Literal["unnamed"] | None = "unnamed"
    """For whom the sender says that it works, which counts only if it is trusted. None is anonymous."""
    in_any_task: bool = False
    """Whether a reply's id counts once among all the sender's messages, and not only within its task."""


class TaskService:
    """`participant` is who calls, or None. `history` is the most messages to show, or None for any number."""

    def __init__(
        self,
        settings: Settings,
        url: str,
        store: Store,
        dispatcher: Dispatcher,
        stopping: anyio.Event,
        on_message: Screen | None = None,
        on_answer: Screen | None = None,
    ) -> None:
        self._settings, self.url, self._stopping = settings, url, stopping
        self._store, self._dispatcher, self._on_message = store, dispatcher, on_message
        self.on_answer = on_answer
        """For a protocol that shows more than a task's events, which have passed it already."""

    def trusts(self, participant: Participant | None) -> bool:
        """Whether their word on the user is believed."""
        return participant is not None and is_among(participant, self._settings.server.trusted_agents)

    def user_of(self, sent: Envelope) -> Participant | None:
        """For whom a task that this opens will work."""
        return sent.user if sent.user != "unnamed" and self.trusts(sent.participant) else sent.participant

    async def open(
        self,
        sent: Envelope,
        message: Incoming,
        lineage: Lineage,
        trace: TraceIds,
        due_at: float | None = None,
    ) -> Task:
        """Store a new task and set it going. Once this returns, the task will run.

        Only a schedule gives `due_at`. If its last task had not ended by then, that one is returned instead.
        """
        if not (sent.participant or self._settings.server.allow_anonymous):
            raise NoParticipant
        if due_at is None and not is_among(sent.participant, self._settings.server.callers):
            raise NotACaller
        refused = None
        if self._on_message and due_at is None:  # A schedule's message is the operator's own.
            try:
                message = await screened_message(Screening(self._on_message, self.user_of(sent)), message)
            except Refused as error:
                message, refused = refused_message(message), error.reason
        message = await self._with_files_stored(sent.task_id, message)
        await self._dispatcher.room()
        key = str(uuid4())
        task = Task(
            id=sent.task_id,
            agent=self._settings.agent.id,
            reporter=sent.participant.id if sent.participant else ANONYMOUS,
            user=self.user_of(sent),
            context_id=sent.context_id or key,
            conversation=Conversation(key=key),
            budget=Budget.granted(self._settings.budget, lineage),
            batch=lineage.batch or "",
            earlier_tries=lineage.earlier_tries or (),
            first_tried_at=None if (age := lineage.seconds_since_first_try) is None else time.time() - age,
            trace=trace,
            due_at=due_at,
            told_time_at=0 if SLEEP.name in self._settings.tools.builtin else None,
        )
        receive(task, message)
        if refusal := refused or task.budget.refusal(self.url):
            task.end(State.REJECTED, refusal, is_refusal=bool(refused))
            task.pending_wake = 0
        # The first step begins in the same commit. The caller is shown that as an event.
        submitted = task.model_copy(update={"version": 0})
        self._dispatcher.claim_new(task)
        stored = await self._store.create(task, sent.message_id, _for(sent.participant, sent.webhook))
        self._dispatcher.dispatch(stored, claimed=stored is task and task.owner is not None)
        return submitted if stored is task else stored

    async def reply(self, sent: Envelope, message: Incoming) -> Task:
        """Add a message to a task: the response to its request, or more for the model to read.

        Raises Refused if a screen does, and then nothing changes.
        """

        def take(task: Task) -> None:
            if sent.context_id not in ("", task.context_id):
                raise WrongContext
            try:
                receive(task, message)
            except Overtaken:
                raise TaskEnded(task.state) from None

        reporter, webhook = (
            self._reporter(sent.participant, sent.task_id),
            _for(sent.participant, sent.webhook),
        )
        if sent.user != "unnamed" and self.trusts(sent.participant):
            # It would count as the task's user's. This comes first, as a repeated message shows the task too.
            named = sent.user.id if sent.user else ANONYMOUS
            if named != (await self._store.get(sent.task_id, reporter, all_calls=False)).user_id:
                raise UnknownTask
        if self._on_message:
            before = await self._store.get(sent.task_id, reporter)
            message = await screened_message(Screening(self._on_message, before.user), message, before)
        if message.files:  # Nothing is stored under a task that is not theirs.
            await self._store.get(sent.task_id, reporter, all_calls=False)
            message = await self._with_files_stored(sent.task_id, message)
        await self._dispatcher.room()
        task = await self._store.change(
            sent.task_id,
            take,
            reporter=reporter,
            message_id=sent.message_id,
            in_any_task=sent.in_any_task,
            webhook=webhook,
        )
        self._dispatcher.dispatch(task)
        return task

    async def cancel(self, participant: Participant | None, task_id: str) -> Task:
        def end(task: Task) -> None:
            cancel(task)
            if participant and participant.id != task.reporter:
                task.new_changes.append(AuditEntry(event="canceled", by=participant.id, via="route"))

        task = await self._store.change(task_id, end, reporter=self._reach(participant, task_id))
        self._dispatcher.dispatch(task)
        return task

    async def get(self, participant: Participant | None, task_id: str) -> Task:
        return await self._store.get(task_id, self._reach(participant, task_id))

    async def file(
        self, participant: Participant | None, task_id: str, file_id: str
    ) -> tuple[Attachment, AsyncGenerator[bytes]]:
        """One that they sent, or an artifact, with its bytes in pieces. Raises UnknownTask or UnknownFile."""
        task = await self._store.get(task_id, self._reach(participant, task_id), all_calls=False)
        if not is_valid_id(file_id):
            raise UnknownFile
        stored = await self._store.files.find(task.id, file_id)
        if stored.file.url or (stored.file.is_private and all(each.id != file_id for each in task.artifacts)):
            raise UnknownFile
        return stored.file, self._store.files.pieces(stored)

    async def listing(
        self,
        participant: Participant | None,
        only: Filter,
        size: int,
        before: tuple[int, str] | None,
        *,
        history: int | None,
    ) -> Listing:
        """Their own tasks. Anonymous callers cannot be told apart, so they list none."""
        if not (participant and is_valid_id(only.context_id or "")):
            return Listing([], 0)
        page = await self._store.queries.listing(
            replace(only, reporter=participant.id), size, before, history
        )
        return replace(page, snapshots=[self._shown(participant, snapshot) for snapshot in page.snapshots])

    async def snapshot(self, participant: Participant | None, task: Task, *, history: int | None) -> Snapshot:
        return self._shown(participant, await self._store.queries.snapshot(task, history, MAX_WEIGHT))

    async def outcome(
        self,
        participant: Participant | None,
        task: Task,
        *,
        wait: bool,
        history: int | None,
        leaves_waits: bool,
    ) -> Snapshot:
        """The task now or, with `wait`, once it has ended or waits for a person, or the agent stops.

        With `leaves_waits`, a long sleep or a wait for a callback is not sat through either.
        """

        def is_at_rest() -> bool:
            waiting = watch.task.status.waiting if leaves_waits else None
            return watch.state.settled or self._stopping.is_set() or bool(waiting and waiting.is_long)

        with self._store.watches.on(task) as watch:
            if wait:
                await watch.until(is_at_rest)
                is_current = (
                    watch.task.version == watch.version and len(watch.task.calls) == watch.task.call_count
                )
                task = watch.task if is_current else await self._store.get(task.id)
            return await self._snapshot(participant, task, watch, history)

    async def follow(
        self,
        participant: Participant | None,
        task: Task,
        until: Callable[[Status], bool],
        *,
        history: int | None,
    ) -> AsyncGenerator[Snapshot | Update]:
        """The task as it stands, then every later event. A status has the calls. The reader sets the pace."""
        seq, status, has_details = task.seq, task.status, sees_details(self._settings.server, participant)
        with self._store.watches.on(task) as watch, open_stream(task.agent):
            yield await self._snapshot(participant, task, watch, history)
            while not (until(status) or watch.purged or self._stopping.is_set()):
                version = watch.version
                if (events := watch.events(after=seq)) is None:
                    events = await self._store.queries.events(task.id, after=seq)
                if not events:
                    await watch.until(lambda seen=version: watch.version > seen or self._stopping.is_set())
                for event in events:
                    seq = event.seq
                    if isinstance(event, TextStreamed | FileAdded):
                        yield event
                    elif isinstance(event, StatusChanged):
                        yield event if has_details else plain_event(event, task.agent)
                        if until(status := event.status):
                            return

    async def approvals(self, participant: Participant | None, after: str | None) -> Page:
        """The open requests that they may decide."""
        if not (participant and is_valid_id(after or "")):
            return Page([])
        return await self._store.approvals.page(participant, after)

    async def decide(self, participant: Participant | None, approval_id: str, decision: Decision) -> Task:
        if participant is None:
            raise approval_service.UnknownApproval
        task = await approval_service.decide(
            self._store, approval_id, decision, participant, "route", self._on_message
        )
        self._dispatcher.dispatch(task)
        return task

    async def webhooks(self, participant: Participant | None, task_id: str) -> list[Webhook]:
        await self._store.get(task_id, self._reporter(participant, task_id))
        return await self._store.webhooks.of(task_id)

    async def add_webhook(self, participant: Participant | None, task_id: str, webhook: Webhook) -> None:
        reporter = self._reporter(participant, task_id)
        await self._store.change(
            task_id, lambda _: None, reporter=reporter, webhook=_for(participant, webhook)
        )

    async def remove_webhook(self, participant: Participant | None, task_id: str, webhook_id: str) -> None:
        await self._store.get(task_id, self._reporter(participant, task_id))
        if is_valid_id(webhook_id):
            await self._store.webhooks.remove(task_id, webhook_id)

    async def take_push(self, call_id: str, token: str) -> None:
        """A child has news for the call that delegated to it. Raises UnknownTask for a wrong token."""

        def note(task: Task) -> None:
            for call in task.open_calls:
                if (
                    call_id == f"{task.id}.{call.number}"
                    and call.delegation
                    and call.delegation.accepts_push(token)
                ):
                    call.take_news()
                    task.owe_wake()
                    return
            raise UnknownTask

        if not is_valid_id(task_id := call_id.partition(".")[0]):
            raise UnknownTask
        self._dispatcher.dispatch(await self._store.change(task_id, note, all_calls=False))

    async def take_callback(self, call_id: str, token: str, answer: str) -> None:
        """The result of a deferred call. Raises UnknownTask, or an error of `task.callbacks`."""
        task_id, _, number = call_id.partition(".")
        if not is_valid_id(task_id):
            raise UnknownTask
        task = await self._store.change(task_id, lambda task: take_answer(task, number, token, answer))
        self._dispatcher.dispatch(task)

    async def _with_files_stored(self, task_id: str, message: Incoming) -> Incoming:
        accepts = self._settings.agent.accepts
        for file in message.files:
            if not is_among_types(file.media_type, accepts):
                cure = f"Send one of {', '.join(accepts)}." if accepts else "Send text or data."
                raise NotAccepted(f"A file of type {file.media_type} is not supported by this agent. {cure}")
        return replace(message, files=await self._store.files.put(task_id, message.files))

    async def _snapshot(
        self, participant: Participant | None, task: Task, watch: Watch, history: int | None
    ) -> Snapshot:
        if events := watch.events(after=0, upto=task.seq):
            return self._shown(participant, Snapshot.of(task, reversed(events), events, history, MAX_WEIGHT))
        return await self.snapshot(participant, task, history=history)

    def _shown(self, participant: Participant | None, snapshot: Snapshot) -> Snapshot:
        snapshot = snapshot._replace(url=self.url)
        return snapshot if sees_details(self._settings.server, participant) else plain_snapshot(snapshot)

    def _reach(self, participant: Participant | None, task_id: str) -> str | None:
        """Like `_reporter`, for reading and canceling. An operator may do that to anybody's task."""
        reporter = self._reporter(participant, task_id)
        return None if participant and is_among(participant, self._settings.server.operators) else reporter

    def _reporter(self, participant: Participant | None, task_id: str) -> str:
        """Whose task `task_id` must be, for this caller to reach it."""
        if not is_valid_id(task_id) or not (participant or self._settings.server.allow_anonymous):
            raise UnknownTask
        return participant.id if participant else ANONYMOUS


def _for(participant: Participant | None, webhook: Webhook | None) -> Webhook | None:
    return replace(webhook, roles=tuple(participant.roles)) if webhook and participant else webhook


def cancel(task: Task) -> None:
    if task.state.terminal:
        raise TaskEnded(task.state)
    task.cancel()
