"""What a caller can do with an agent's tasks, whatever protocol it speaks. It knows no wire format."""

import time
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
from tiny_harness.store.rows import UnknownTask
from tiny_harness.store.store import Store
from tiny_harness.store.webhooks import Webhook
from tiny_harness.task import callbacks
from tiny_harness.task.approvals import Decision
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.budget import Budget, Lineage
from tiny_harness.task.files import is_among_types
from tiny_harness.task.messages import receive
from tiny_harness.task.people import Participant, is_among
from tiny_harness.task.requests import Incoming
from tiny_harness.task.states import Overtaken, State
from tiny_harness.task.task import ANONYMOUS, Conversation, Task
from tiny_harness.task_reader import TaskReader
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
    """A reply is a repeat if its sender has used its id in any task, and not only in this one."""


class TaskService(TaskReader):
    """Adds the changes to what a TaskReader can do: sending, canceling, deciding, and webhooks."""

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
        super().__init__(settings, url, store, stopping)
        self._dispatcher, self._on_message = dispatcher, on_message
        self.on_answer = on_answer
        """A task's events have passed this screen. A protocol that shows anything else must apply it."""

    def trusts(self, participant: Participant | None) -> bool:
        """Whether this caller is believed when it names the user for whom it works."""
        return participant is not None and is_among(participant, self._settings.server.trusted_agents)

    def user_of(self, sent: Envelope) -> Participant | None:
        """The user for whom the message is sent: the one that a trusted sender names, or else the sender."""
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
        await self._dispatcher.wait_for_room()
        task = self._new_task(sent, lineage, trace, due_at)
        receive(task, message)
        if refusal := refused or task.budget.refusal(self.url):
            task.end(State.REJECTED, refusal, is_refusal=bool(refused))
            task.pending_wake = 0  # It needs no workflow.
        # The commit also begins the first step. The caller gets the task as it was before that, and
        # then sees the step begin as an event.
        submitted = task.model_copy(update={"version": 0})
        self._dispatcher.claim_new(task)
        stored = await self._store.create(task, sent.message_id, _with_roles(sent.participant, sent.webhook))
        is_new = stored is task
        self._dispatcher.dispatch(stored, claimed=is_new and task.owner is not None)
        return submitted if is_new else stored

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

        reporter = self._reporter(sent.participant, sent.task_id)
        names_user = sent.user != "unnamed" and self.trusts(sent.participant)
        if names_user or self._on_message or message.files:
            # The task must be theirs before anything is screened or stored, and before a repeat shows it.
            before = await self._store.get(sent.task_id, reporter, all_calls=bool(self._on_message))
            if names_user and before.user_id != (user.id if (user := self.user_of(sent)) else ANONYMOUS):
                raise UnknownTask
            if self._on_message:
                message = await screened_message(Screening(self._on_message, before.user), message, before)
            if message.files:
                message = await self._with_files_stored(sent.task_id, message)
        await self._dispatcher.wait_for_room()
        task = await self._store.change(
            sent.task_id,
            take,
            reporter=reporter,
            message_id=sent.message_id,
            in_any_task=sent.in_any_task,
            webhook=_with_roles(sent.participant, sent.webhook),
        )
        self._dispatcher.dispatch(task)
        return task

    async def cancel(self, participant: Participant | None, task_id: str) -> Task:
        def end(task: Task) -> None:
            cancel(task)
            if participant and participant.id != task.reporter:
                task.new_changes.append(AuditEntry(event="canceled", by=participant.id, via="route"))

        task = await self._store.change(
            task_id, end, reporter=self._reporter_unless_operator(participant, task_id)
        )
        self._dispatcher.dispatch(task)
        return task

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
            task_id, lambda _: None, reporter=reporter, webhook=_with_roles(participant, webhook)
        )

    async def remove_webhook(self, participant: Participant | None, task_id: str, webhook_id: str) -> None:
        await self._store.get(task_id, self._reporter(participant, task_id))
        if is_valid_id(webhook_id):
            await self._store.webhooks.remove(task_id, webhook_id)

    async def take_push(self, call_id: str, token: str) -> None:
        """A child has news for the call that delegated to it. Raises UnknownTask for a wrong token."""

        def take(task: Task) -> None:
            if not callbacks.take_push(task, call_id, token):
                raise UnknownTask

        if not is_valid_id(task_id := call_id.partition(".")[0]):
            raise UnknownTask
        self._dispatcher.dispatch(await self._store.change(task_id, take, all_calls=False))

    async def take_callback(self, call_id: str, token: str, answer: str) -> None:
        """The result of a deferred call. Raises UnknownTask, or an error of `task.callbacks`."""
        task_id, _, number = call_id.partition(".")
        if not is_valid_id(task_id):
            raise UnknownTask
        task = await self._store.change(
            task_id, lambda task: callbacks.take_answer(task, number, token, answer)
        )
        self._dispatcher.dispatch(task)

    def _new_task(self, sent: Envelope, lineage: Lineage, trace: TraceIds, due_at: float | None) -> Task:
        key = str(uuid4())
        return Task(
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

    async def _with_files_stored(self, task_id: str, message: Incoming) -> Incoming:
        accepts = self._settings.agent.accepts
        for file in message.files:
            if not is_among_types(file.media_type, accepts):
                cure = f"Send one of {', '.join(accepts)}." if accepts else "Send text or data."
                raise NotAccepted(f"A file of type {file.media_type} is not supported by this agent. {cure}")
        return replace(message, files=await self._store.files.put(task_id, message.files))


def _with_roles(participant: Participant | None, webhook: Webhook | None) -> Webhook | None:
    """A webhook keeps its owner's roles, which decide whether its pushes show details."""
    return replace(webhook, roles=tuple(participant.roles)) if webhook and participant else webhook


def cancel(task: Task) -> None:
    if task.state.terminal:
        raise TaskEnded(task.state)
    task.cancel()
