"""What an approver's decision, or the lack of one, does to a task."""

from pydantic import JsonValue

from tiny_harness.task.approvals import Channel, Decision
from tiny_harness.task.calls import Call
from tiny_harness.task.people import Participant
from tiny_harness.task.requests import MAX_NESTING, Response, Verdict, nests_too_deep
from tiny_harness.task.states import CallState
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject


class AlreadyDecided(Exception):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(too_late(verdict))


class BadEdit(Exception):
    pass


def too_late(verdict: Verdict) -> str:
    how = "has expired" if verdict == "expired" else f"was already {verdict}"
    return f"That request {how}, so your reply changed nothing."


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
        request, terms = call.request, call.terms
        if request and terms and request.request_id == approval_id and call.state is CallState.ASKING:
            if decision.approved and decision.arguments is not None:
                shown, wanted = request.arguments or {}, call.bound | decision.arguments
                if (edited := _edited(shown, wanted, terms.editable)) is not None:
                    call.edit(edited, by, via)
            call.respond(Response(decision.text or "", decision.approved, approval_id), by, via)
            task.update_status()
            task.owe_wake()
            return call
    raise AlreadyDecided(verdict_of(task, approval_id) or "withdrawn")


def _edited(shown: JsonObject, wanted: JsonObject, editable: tuple[str, ...]) -> JsonObject | None:
    """The arguments after the edit, or None if it changes nothing."""
    if nests_too_deep(wanted):
        raise BadEdit(f"The arguments nest over {MAX_NESTING} levels deep.")
    kept = {name: value for name, value in shown.items() if name in wanted and same_json(value, wanted[name])}
    changed = (shown.keys() | wanted.keys()) - kept.keys()
    if forbidden := sorted(changed.difference(editable)):
        allowed = (
            f"Only these may change: {', '.join(editable)}." if editable else "This rule allows no edits."
        )
        raise BadEdit(f"The edit changes or leaves out {', '.join(forbidden):.200}. {allowed}")
    return wanted | kept if changed else None


def same_json(one: JsonValue, other: JsonValue) -> bool:
    """As JSON has it, where 900.0 is 900, and true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_json(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
