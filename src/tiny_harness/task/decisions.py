"""What an approver's decision, or the lack of one, does to a task."""

from tiny_harness.task.approvals import Channel, Decision
from tiny_harness.task.calls import Call
from tiny_harness.task.edits import after_edit, require_lower
from tiny_harness.task.people import Participant
from tiny_harness.task.requests import Response, Verdict
from tiny_harness.task.states import CallState
from tiny_harness.task.task import Task

CHANGED_NOTHING = "so your reply changed nothing."


class AlreadyDecided(Exception):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(too_late(verdict))


def too_late(verdict: Verdict) -> str:
    how = "has expired" if verdict == "expired" else f"was already {verdict}"
    return f"That request {how}, {CHANGED_NOTHING}"


def verdict_of(task: Task, request_id: str) -> Verdict | None:
    """The task must have all its calls loaded."""
    return next((c.verdicts[request_id] for c in task.calls.values() if request_id in c.verdicts), None)


def expire_requests(task: Task) -> None:
    if expired := [call for call in task.open_calls if call.has_expired]:
        for call in expired:
            call.expire()
        task.update_status()


def decide(task: Task, approval_id: str, decision: Decision, by: Participant, via: Channel) -> Call:
    """The caller has made sure that `by` may decide. The task must have all its calls loaded."""
    expire_requests(task)
    for call in task.open_calls:
        request = call.request if call.has_own_approval else None
        if request and request.request_id == approval_id and call.state is CallState.ASKING:
            if decision.approved and decision.arguments is not None:
                shown, wanted = request.arguments or {}, call.bound | decision.arguments
                editable = call.terms.editable if call.terms else ()
                if (edited := after_edit(shown, wanted, editable)) is not None:
                    require_lower(shown, edited, call.terms.only_lower if call.terms else ())
                    call.edit(edited, by, via, decision.text or "")
            call.respond(Response(decision.text or "", decision.approved, approval_id), by, via)
            task.update_status()
            task.owe_wake()
            return call
    raise AlreadyDecided(verdict_of(task, approval_id) or "withdrawn")
