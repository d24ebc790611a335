"""A task, and the rules that keep its state in line with its calls. There is no I/O here.

The store loads a task under a lock, applies a rule from this package, and commits the task together with the
calls, events and transcript entries that the rule produced. So each rule is atomic, and these hold:

- Every state change obeys a table in `states`.
- A task completes only with an empty inbox, so an acknowledged message is always read.
- Only the newest attempt may start a step or a call, and a call takes only its first result.
- One request shows at a time, and a reply counts only for that one. A request for staff never shows.
- Every call gets a result in the transcript, in the order of the calls, even if the task is cut short.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field
from pydantic.dataclasses import dataclass

from tiny_harness.task.approvals import Audience
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.budget import Budget
from tiny_harness.task.calls import Call
from tiny_harness.task.events import Event, FileAdded, Status, StatusChanged, TextStreamed
from tiny_harness.task.failures import DEADLINE_REACHED
from tiny_harness.task.files import MAX_FILES, Attachment
from tiny_harness.task.model_calls import MAX_KEPT, MODEL_CALL, ModelCall
from tiny_harness.task.people import Participant
from tiny_harness.task.requests import Request
from tiny_harness.task.states import MOVES, CallState, Overtaken, State
from tiny_harness.task.transcript import Entry, JsonObject, Outcome, Trouble, Usage, UserMessage
from tiny_harness.task.waiting import Waiting, moment
from tiny_harness.telemetry.spans import TraceIds

ANONYMOUS = ""


class Conversation(BaseModel):
    """What a task inherits from the one before it in its context."""

    key: str
    """Made by us and random, unlike the context id, which a caller may choose."""
    model: str | None = None
    effort: str | None = None
    peer_contexts: dict[str, str] = Field(default_factory=dict[str, str])
    """Of the peers that make their own context ids."""
    left_out: list[str] = Field(default_factory=list[str])
    """Failed tasks that the model will not read past."""
    has_files: bool = False


@dataclass(frozen=True)
class Owner:
    """The process whose runner drives the task, and so makes every call of it that is running."""

    id: str
    since: float


def _named(reporter: str) -> Participant | None:
    return Participant(reporter) if reporter else None


def _from_text(stored: object) -> object:
    return UserMessage(stored) if isinstance(stored, str) else stored  # As release 0.1 kept it.


class Task(BaseModel):
    id: str
    agent: str
    reporter: str
    """The id of the participant who sent it: a person, or the agent that delegated it."""
    user: Participant | None = Field(default_factory=lambda given: _named(given["reporter"]))
    """The person for whom the whole chain works."""
    context_id: str
    conversation: Conversation
    budget: Budget
    trace: TraceIds = TraceIds()
    is_follow_up: bool = False
    batch: str = ""
    """Shared by the tasks that one step of a parent delegated together. They do not read each other."""
    due_at: float | None = None
    """If a schedule made it: the time of that firing."""
    retry_of: str | None = None
    retried_as: str | None = None
    """The ids of the failed task that an operator made this one from, and of the one made from this."""
    earlier_tries: tuple[str, ...] = ()
    """The tasks that have worked on the same request. Their results stand in for the same calls."""
    first_tried_at: float | None = None
    """When the first try began, if this task or one above it is a retry. Calls since then may be repeats."""
    goal: str = ""
    created_at: float = Field(default_factory=time.time)
    status: Status = Field(default_factory=lambda: Status(0, time.time(), State.SUBMITTED))
    owner: Owner | None = None
    has_webhooks: bool = False

    inbox: list[Annotated[UserMessage, BeforeValidator(_from_text)]] = Field(
        default_factory=list[UserMessage]
    )
    has_asked: bool = False
    replaced_at: float = 0
    """When the request that was shown last took the place of an earlier one."""

    transcript_length: int = 0
    steps: int = 0
    failures: int = 0
    compactions: int = 0
    """Since the last reply, like `failures`."""
    retry_at: float = 0
    told_time_at: float | None = None
    """When the model was last told the time. None if it is not to be told."""
    was_silent: bool = False
    """The model's last reply was empty."""
    suspects: list[str] = Field(default_factory=list[str])
    """Failed tasks that its first step is being tried without."""
    own_usage: Usage = Usage()
    paid_for: list[str] = Field(default_factory=list[str])
    """Its newest model calls, each as JSON. Every commit loads and saves them, and few read them."""
    charged_usd: float = 0
    """How much of its cost has been counted against its user's daily limit."""
    plan: list[JsonObject] = Field(default_factory=list[JsonObject])
    artifacts: list[Attachment] = Field(default_factory=list[Attachment])
    """The files that its calls have returned."""

    call_count: int = 0
    first_call: int = 0
    """The number of the first call of the last step that made any."""
    earlier_usage: Usage = Usage()
    """Of the children of the calls before that one."""
    troubles: list[Trouble] = Field(default_factory=list[Trouble])
    unknown_calls: list[int] = Field(default_factory=list[int])
    """Calls whose outcome is unknown, here or at a child. They are kept apart, as they may be settled."""

    # The store changes these without loading the task, so they are columns and not part of its body.
    version: int = Field(default=1, exclude=True)
    """Counts every write."""
    seq: int = Field(default=0, exclude=True)
    """The number of the last event."""
    attempt: int = Field(default=0, exclude=True)
    """Counts the times that a runner has taken the task."""
    pending_wake: int = Field(default=0, exclude=True)
    """The last version that the workflow may not have been woken for, or 0."""
    text_from: int = Field(default=0, exclude=True)
    """The event with which the text of the answer so far begins, or 0."""

    has_doubts: bool = Field(default=True, exclude=True)
    """Off if, when it was loaded, no call in its conversation was in doubt, apart from its own open ones."""
    calls: dict[int, Call] = Field(default_factory=dict[int, Call], exclude=True)
    """Those that were loaded, by number. The last step's always are."""
    new_events: list[Event] = Field(default_factory=list[Event], exclude=True)
    new_entries: dict[int, Entry] = Field(default_factory=dict[int, Entry], exclude=True)
    """By position."""
    new_files: list[Attachment] = Field(default_factory=list[Attachment], exclude=True)
    new_changes: list[AuditEntry] = Field(default_factory=list[AuditEntry], exclude=True)
    """What an operator has done to the whole task."""

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def user_id(self) -> str:
        return self.user.id if self.user else ANONYMOUS

    @property
    def step_calls(self) -> list[Call]:
        return [self.calls[number] for number in range(self.first_call, self.call_count)]

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.step_calls if call.is_open]

    @property
    def is_stepping(self) -> bool:
        """Whether it is the model's turn."""
        return not (self.state.terminal or self.open_calls)

    @property
    def is_over(self) -> bool:
        return self.state.terminal and not self.open_calls

    @property
    def is_overdue(self) -> bool:
        return self.budget.seconds_left == 0 and not self.state.terminal

    @property
    def is_busy(self) -> bool:
        """Whether it is at work: neither over, nor parked for a person, a time or a callback."""
        working = any(call.state is not CallState.ASKING and not call.waiting for call in self.open_calls)
        return working or not (self.state.settled or self.status.waiting)

    @property
    def new_audit(self) -> list[AuditEntry]:
        whose = {"agent": self.agent, "task_id": self.id, "user": self.user_id or None}
        of_calls = (entry for call in self.calls.values() for entry in call.new_audit)
        return [entry.model_copy(update=whose) for entry in (*self.new_changes, *of_calls)]

    @property
    def model_calls(self) -> list[ModelCall]:
        return [*map(MODEL_CALL.validate_json, self.paid_for)]

    @property
    def usage(self) -> Usage:
        children = (call.sub_task.usage for call in self.step_calls if call.sub_task)
        return sum(children, self.own_usage + self.earlier_usage)

    def due_calls(self, but: Collection[int] = ()) -> list[Call]:
        now, calls = time.time(), (call for call in self.open_calls if call.number not in but)
        return [call for call in calls if call.due_at is not None and call.due_at <= now]

    def seconds_to_work(self, but: Collection[int] = ()) -> float | None:
        """Until a runner has something to do, apart from those calls. None means only after news."""
        times = [call.due_at for call in self.open_calls if call.number not in but]
        times += [self.retry_at] if self.is_stepping else []
        times += [] if self.state.terminal else [self.budget.deadline_at]
        return min((max(0.0, at - time.time()) for at in times if at is not None), default=None)

    def audience(self, by: tuple[str, ...] | None) -> Audience:
        return Audience(by, self.user_id, self.reporter)

    def check_attempt(self, attempt: int) -> None:
        if attempt != self.attempt:
            raise Overtaken

    def call_id(self, number: int) -> str:
        return f"{self.id}.{number}"

    def call(self, number: int) -> Call:
        """One of the last step's calls."""
        if not self.first_call <= number < self.call_count:
            raise Overtaken
        return self.calls[number]

    # Ending.

    def cancel(self) -> None:
        self.end(State.CANCELED, "The task was canceled.")
        self.owe_wake()

    def enforce_deadline(self) -> None:
        if self.is_overdue:
            self.end(State.FAILED, f"{DEADLINE_REACHED} without an answer.")

    def end(self, state: State, text: str, *, is_refusal: bool = False) -> None:
        """End the task without an answer, and give each open call a result."""
        self.move(state, text, is_refusal=is_refusal)
        for call in self.open_calls:
            call.interrupt()
            if call.callback and call.callback.is_answered:  # No hook has seen it, so no model may.
                call.late_result = call.callback.answer
                self.resolve(call, "ok", f"The call was answered, but the answer was not read. {text}")
                continue
            partly = " The peer may have done some or all of the work." if call.sub_task else ""
            placed = " Its request had been made." if call.callback and call.callback.is_placed else ""
            result = f"The call did not finish. {text}{partly}{placed}"
            is_checked = call.check and call.interrupted
            is_question = call.request and call.request.type == "question"
            if not call.interrupted and (call.fingerprint or call.sub_task or call.waiting or is_question):
                call.entry.cause = "stopped"
            self.resolve(call, "error", result, withdraw=bool(call.delegation or is_checked))

    # Keeping the status in line with the calls.

    def report(self, progress: str = "") -> None:
        """Publish progress, unless a request or a wait is showing: that stays the status until it is over."""
        if self.state is State.WORKING and not self.status.waiting:
            self.move(State.WORKING, progress)

    def say(self, text: str) -> None:
        """Like `report`, for words that stay in the task's history."""
        self.move(State.WORKING, text, spoken=True)

    def update_status(self) -> bool:
        """Bring the status in line with what the calls ask or wait for, and say whether that changed it."""
        calls = self.open_calls
        requests = [call.request for call in calls if call.request and call.asks_reporter]
        waits = [self._until_deadline(waiting) for call in calls if (waiting := call.waits_for)]
        if self.status.request in requests:
            return False
        # The next request waits until the last response is acted on, so that a doubled "yes" meets none.
        if requests and not any(call.response for call in calls):
            self.show(requests[0])
        elif waits and len(waits) == len(calls):
            first = min(waits, key=lambda waiting: (waiting.reason != "approval", waiting.ends_at))
            if self.status.waiting == first:
                return False
            self.show_wait(first)
        elif self.status.request or self.status.waiting:
            self.move(State.WORKING)
        else:
            return False
        return True

    def _until_deadline(self, waiting: Waiting) -> Waiting:
        """Show the task's deadline as the end of a wait that would outlast it."""
        latest = self.budget.capped(waiting.ends_at)
        is_cut = waiting.until and waiting.reason != "time" and latest < waiting.ends_at
        return replace(waiting, until=moment(latest)) if is_cut else waiting

    def show(self, request: Request, preface: str = "") -> None:
        if self.has_asked and request != self.status.request:
            self.replaced_at = time.time()
        self.has_asked = True
        asker = "" if request.asked_by == self.agent else f"{request.asked_by} asks: "
        options = f" ({' / '.join(request.options)})" if request.options else ""
        self.move(State.INPUT_REQUIRED, preface + asker + request.text + options, request)

    def show_wait(self, waiting: Waiting, preface: str = "") -> None:
        state = State.AUTH_REQUIRED if waiting.reason == "approval" else State.WORKING
        self.move(state, preface + waiting.text, waiting=waiting)

    # Writing down what happened.

    def move(
        self,
        state: State,
        text: str = "",
        request: Request | None = None,
        *,
        spoken: bool = False,
        waiting: Waiting | None = None,
        is_data: bool = False,
        is_refusal: bool = False,
    ) -> None:
        if state not in MOVES.get(self.state, ()):
            raise Overtaken
        self.status = Status(
            self.next_seq(), time.time(), state, text, request, spoken, waiting, is_data, is_refusal
        )
        self.new_events.append(StatusChanged(self.seq, self.status, {}))

    def write(self, text: str, *, append: bool, last: bool = False, is_data: bool = False) -> None:
        """Add to the text of the answer, or replace it."""
        self.new_events.append(TextStreamed(self.next_seq(), text, append, last, is_data=is_data))
        if not append:
            self.text_from = self.seq if text else 0

    def record(self, *entries: Entry) -> None:
        self.new_entries.update(enumerate(entries, self.transcript_length))
        self.transcript_length += len(entries)

    def spend(self, made: Sequence[ModelCall]) -> None:
        self.own_usage = sum((call.usage for call in made), self.own_usage)
        self.paid_for = [*self.paid_for, *(call.as_json for call in made)][-MAX_KEPT:]

    def resolve(
        self,
        call: Call,
        outcome: Outcome,
        text: str,
        files: Sequence[Attachment] = (),
        *,
        withdraw: bool = False,
    ) -> None:
        result = call.finish(outcome, text, withdraw=withdraw)
        self.new_entries[call.position] = replace(result, files=tuple(files))

    def attach(self, files: Sequence[Attachment]) -> None:
        """Their bytes are stored already. From now on they are kept with the task, and can be named."""
        self.new_files += files
        self.conversation.has_files |= bool(files)

    def publish(self, files: Sequence[Attachment]) -> bool:
        """Make them artifacts. False if there was no room for all."""
        known = {each.id for each in self.artifacts}
        new = [*{each.id: each for each in files if not (each.is_private or each.id in known)}.values()]
        for file in new[: MAX_FILES - len(known)]:
            self.artifacts.append(file)
            self.new_events.append(FileAdded(self.next_seq(), file))
        return len(known) + len(new) <= MAX_FILES

    def owe_wake(self) -> None:
        """For a change that the runner did not make, so that the workflow has to be told of it."""
        self.pending_wake = self.version

    def next_seq(self) -> int:
        self.seq += 1
        return self.seq
