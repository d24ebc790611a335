"""A call that the model makes: to a tool, a person or a peer. It is stored as a row of its own."""

import json
import time
from dataclasses import replace

from pydantic import BaseModel, Field, JsonValue

from tiny_harness.task.approvals import MAX_REASON, Channel, Terms
from tiny_harness.task.audit import AuditEntry, CallEvent
from tiny_harness.task.delegation import ChildSnapshot, DelegationRecord, SubTask
from tiny_harness.task.edits import raised
from tiny_harness.task.outside import Callback, Check
from tiny_harness.task.people import Participant
from tiny_harness.task.requests import Request, Response, Verdict
from tiny_harness.task.states import CALL_MOVES, CallState, Overtaken
from tiny_harness.task.timeline import TimelineEntry
from tiny_harness.task.transcript import JsonObject, Outcome, ToolCall, ToolResult
from tiny_harness.task.waiting import Waiting, moment

OUTCOME_UNKNOWN = (
    "Outcome unknown: the call was interrupted and may or may not have taken effect. "
    "Check before you try it again, and tell the participant."
)


class Call(BaseModel):
    number: int
    """Among the calls of its task, from 0."""
    position: int
    """The place in the transcript that is kept for its result."""
    tool_call: ToolCall
    tool: str
    """The tool's own name, where the model was given another."""
    entry: TimelineEntry
    state: CallState = CallState.PENDING
    edited: JsonObject | None = None
    """The arguments that an approver put in place of the model's."""
    edit_reason: str = ""
    raised: tuple[str, ...] = ()
    """The numbers that whoever decided the latest request changed, other than by lowering them."""
    bound: JsonObject = Field(default_factory=JsonObject)
    """The arguments that were filled in from the user."""

    key: str
    """Its idempotency key."""
    fingerprint: str = ""
    """Of the tool and the arguments. It is set when the call first starts."""
    interrupted: bool = False
    """An earlier try may have taken effect."""
    had_effect: bool = False
    """The tool ran to its end, or its request went out, though the model is told of an error."""
    maker: str | None = None
    """The process that may still be making the last try."""
    check: Check | None = None
    callback: Callback | None = None
    failures: int = 0
    wake_at: float | None = None
    news: int = 0
    """Counts replies and pushes, so that one that arrives while the runner has the call is not missed."""

    request: Request | None = None
    terms: Terms | None = None
    """Of a request for approval that is this agent's own, unless release 0.1 made it."""
    response: Response | None = None
    responder: Participant | None = None
    verdicts: dict[str, Verdict] = Field(default_factory=dict[str, Verdict])
    """How each of its requests ended, by id."""

    delegation: DelegationRecord | None = None
    sub_task: SubTask | None = None
    waiting: Waiting | None = None
    """What it is parked for, or what its child is."""
    reused: str | None = None
    """The id of the call of an earlier try whose result it was given. It was not made itself."""
    late_result: str | None = None
    """What became known only after the model had been given the call's result."""

    new_audit: list[AuditEntry] = Field(default_factory=list[AuditEntry], exclude=True)

    @property
    def is_open(self) -> bool:
        return self.state not in (CallState.DONE, CallState.SETTLED)

    @property
    def due_at(self) -> float | None:
        """When a runner that is not at work on the call has to take it up. None means only after news."""
        return 0 if self.state in (CallState.PENDING, CallState.RUNNING) else self.wake_at

    @property
    def in_doubt(self) -> bool:
        """Whether it may have taken effect without the model being told so."""
        ended_so = self.entry.outcome == "unknown" and self.entry.settled != "error"
        return self.interrupted or self.state is CallState.RUNNING or ended_so or self.had_effect

    @property
    def is_unknown(self) -> bool:
        """Whether the model was told that the outcome is unknown, and nobody has found it out since."""
        return self.entry.outcome == "unknown" and self.entry.settled is None

    @property
    def arguments(self) -> str:
        """JSON text, which may be invalid."""
        return (
            self.tool_call.arguments if self.edited is None else json.dumps(self.edited, ensure_ascii=False)
        )

    @property
    def waits_for(self) -> Waiting | None:
        """What it waits for, unless that is a reply from the task's reporter."""
        if self.state is CallState.ASKING and self.terms and self.terms.by is not None:
            return Waiting("approval", moment(self.terms.expires_at) if self.terms.expires_at else None)
        return self.waiting

    @property
    def asks_reporter(self) -> bool:
        return self.state is CallState.ASKING and not self.waits_for

    @property
    def has_own_approval(self) -> bool:
        """Whether its request is this agent's own, and for an approval. Release 0.1 kept no terms for one."""
        return bool(self.terms or (self.request and self.request.type == "approval" and not self.sub_task))

    @property
    def has_expired(self) -> bool:
        return self.state is CallState.ASKING and bool(self.terms and self.terms.has_expired)

    @property
    def open_delegation(self) -> DelegationRecord:
        """Raises Overtaken once the call is closed."""
        if self.delegation is None:
            raise Overtaken
        return self.delegation

    def ask(self, request: Request | None, terms: Terms | None = None) -> None:
        """Say what the call now needs from a person, if anything. A response counts for one request only."""
        if request != self.request:
            self._move(CallState.ASKING if request else CallState.WAITING)
            self._close_request()
            self.request, self.terms, self.raised = request, terms, ()
            self._audit("requested")

    def edit(self, arguments: JsonObject, by: Participant, via: Channel, reason: str) -> None:
        """Change the call that is being asked about. `arguments` include the bound ones."""
        if not (self.request and self.state is CallState.ASKING):
            raise Overtaken
        self.raised = raised(self.request.arguments or {}, arguments)
        self.request = replace(self.request, arguments=arguments)
        self.edited = {name: value for name, value in arguments.items() if name not in self.bound}
        self.edit_reason = reason
        self._audit("edited", by, via)

    def respond(self, response: Response, by: Participant | None, via: Channel) -> None:
        self._answer(response, response.verdict)
        self.responder = by
        self._audit("approved" if response.approved else "denied", by, via, response.text)

    def expire(self) -> None:
        self._answer(Response(approved=False, request_id=self.request and self.request.request_id), "expired")
        self._audit("expired")

    def start(self, fingerprint: str, key: str, *, repeatable: bool) -> None:
        """Store this before the call is made. It is the one gate between the model and an effect."""
        unapproved = self.request and not (self.response and self.response.approved)
        is_placed = self.callback and self.callback.is_placed
        if unapproved or is_placed or (self.interrupted and not repeatable):
            raise Overtaken
        self._move(CallState.RUNNING)
        self.fingerprint, self.key, self.wake_at = fingerprint, key, None

    def interrupt(self) -> None:
        """If the call is running, note that its result will not come, so it may have taken effect."""
        if self.state is CallState.RUNNING:
            self._move(CallState.WAITING)
            self.interrupted, self.wake_at = True, 0

    def fail(self, retry_at: float, *, maybe_happened: bool, uses_attempt: bool = True) -> None:
        self._move(CallState.WAITING)
        self.failures += uses_attempt
        self.interrupted |= maybe_happened
        self.wake_at, self.maker = retry_at, None

    def park(self, waiting: Waiting) -> None:
        """Nothing more is to be done until that time, or until there is news."""
        self._move(CallState.WAITING)
        self._close_request()
        self.waiting, self.wake_at, self.maker = waiting, waiting.ends_at, None

    def wait(self, until: float | None, news_seen: int) -> None:
        if not self.is_open:
            raise Overtaken
        self.interrupt()
        if self.news == news_seen:
            self.wake_at = until
            if self.state is CallState.PENDING:
                self._move(CallState.WAITING)

    def take_news(self) -> None:
        self.news += 1
        self.wake_at = 0

    def finish(self, outcome: Outcome, text: str, *, withdraw: bool = False) -> ToolResult:
        """Take the call's one result. With `withdraw`, it stays open to cancel its child or to be checked."""
        if self.entry.outcome:
            raise Overtaken
        # That a later try failed says nothing of an earlier one that gave no answer.
        if outcome == "unknown" or (self.interrupted and outcome != "ok"):
            outcome, text = "unknown", f"{OUTCOME_UNKNOWN}\n{text}".strip()
        if self.edited is not None:
            why = self.edit_reason and f" Their reason: {json.dumps(self.edit_reason, ensure_ascii=False)}"
            text = f"An approver changed the arguments of this call to {self.arguments}.{why}\n{text}"
        if outcome == "error" and not (self.fingerprint or self.sub_task or self.reused or self.entry.cause):
            self.entry.cause = "not_run"
        elif outcome == "error" and self.sub_task and self.sub_task.state == "CANCELED":
            self.entry.cause = "stopped"
        self.entry.outcome, self.entry.ended_at, self.interrupted = outcome, time.time(), False
        self._close_request()
        self.waiting = None
        if self.callback:
            self.had_effect |= outcome == "error" and self.callback.is_placed
            self.callback.receipt, self.callback.answer = "", ""
        # The transcript has the arguments and the result. The row keeps them only for a settlement.
        arguments = self.tool_call.arguments if outcome == "unknown" else "{}"
        self.tool_call = ToolCall(self.tool_call.name, arguments, self.tool_call.id)
        if withdraw:
            self._move(CallState.WITHDRAWING)
            self.take_news()
        else:
            self.close()
        return ToolResult(self.tool_call.id, self.tool_call.name, text, outcome)

    def close(self) -> None:
        self._move(CallState.DONE)
        self.delegation = self.wake_at = None

    def resolve_doubt(self, *, happened: bool) -> None:
        """A check has found out in time, before the model was told anything."""
        if self.entry.outcome or not self.interrupted:
            raise Overtaken
        self.interrupted = False
        self._audit_settlement(happened, "check")

    def settle(self, result: str, via: Channel, by: Participant | None = None, *, happened: bool) -> None:
        """The real outcome has become known. The first one stays on record."""
        if not self.is_unknown:
            raise Overtaken
        self._move(CallState.SETTLED)
        self.entry.settled, self.late_result, self.wake_at = "ok" if happened else "error", result, None
        self._audit_settlement(happened, via, by)

    def has_seen(self, child: ChildSnapshot) -> bool:
        return child == (
            self.sub_task,
            self.entry.children,
            self.request,
            self.open_delegation.progress,
            self.waiting,
        )

    def note_child(self, child: ChildSnapshot) -> None:
        """Keep the child's state. That there is a child also proves that the request arrived."""
        if self.state is CallState.RUNNING:
            self._move(CallState.WAITING)
            self.wake_at = 0
        self.open_delegation.progress, self.interrupted = child.progress, False
        self.sub_task, self.entry.children, self.waiting = child.sub_task, child.timeline, child.waiting

    def _answer(self, response: Response, verdict: Verdict) -> None:
        if self.state is not CallState.ASKING:
            raise Overtaken
        self._move(CallState.WAITING if self.sub_task else CallState.PENDING)
        self.response, self.verdicts[response.request_id or ""] = response, verdict
        self.take_news()

    def _close_request(self) -> None:
        if self.request and not self.response:
            self.verdicts.setdefault(self.request.request_id, "withdrawn")
            self._audit("withdrawn")
        self.request = self.terms = self.response = self.responder = None

    def _audit_settlement(self, happened: bool, via: Channel, by: Participant | None = None) -> None:
        given: JsonValue = json.loads(self.arguments.strip() or "{}")
        entry = AuditEntry(
            event="settled",
            call=self.number,
            tool=self.tool,
            arguments=(given if isinstance(given, dict) else {}) | self.bound,
            by=by.id if by else None,
            via=via,
            happened=happened,
        )
        self.new_audit.append(entry)

    def _audit(
        self, event: CallEvent, by: Participant | None = None, via: Channel | None = None, text: str = ""
    ) -> None:
        if (request := self.request) and request.type == "approval":
            entry = AuditEntry(
                event=event,
                call=self.number,
                tool=request.tool or self.tool,
                arguments=request.arguments or {},
                approval_id=request.request_id,
                asked_by=request.asked_by,
                approvers=self.terms.by if self.terms else None,
                by=by.id if by else None,
                via=via,
                text=text[:MAX_REASON] or None,
            )
            self.new_audit.append(entry)

    def _move(self, state: CallState) -> None:
        if state not in CALL_MOVES.get(self.state, ()):
            raise Overtaken
        self.state = state
