"""Asking a person before a call is made."""

from uuid import NAMESPACE_URL, uuid5

from tiny_harness.calls.context import Ask, CallContext, Done
from tiny_harness.calls.repeats import Doubts, Fingerprint
from tiny_harness.task.requests import MAX_NESTING, Request, Response, approval_text, nests_too_deep
from tiny_harness.task.transcript import JsonObject

_INTERRUPTED = "The same call was interrupted and may already have taken effect. "
_UNDER_WAY = "The same call is still under way and may already have taken effect. "


def request_id(call: CallContext, subject: str) -> str:
    return str(uuid5(NAMESPACE_URL, f"{call.task.id}/{call.number}/{subject}"))


def response_to(call: CallContext, request: Request) -> Response | None:
    response = call.record.response
    return response if response and response.request_id == request.request_id else None


def require_approval(
    call: CallContext,
    name: str,
    arguments: JsonObject,
    fingerprint: Fingerprint,
    *,
    by_rule: bool,
    doubts: Doubts,
) -> Ask | Done | None:
    """None once the call may be made."""
    warning = _INTERRUPTED if doubts.keys else _UNDER_WAY if doubts.under_way else ""
    asked = call.record.request
    if not (by_rule or warning or asked):
        return None
    if nests_too_deep(arguments):
        return Done(
            "error", f"The tool did not run. Arguments that nest over {MAX_NESTING} deep cannot be approved."
        )
    # The ids cover the exact tool, so a yes does not carry over to another that takes its name.
    first_id, second_id = (request_id(call, fingerprint.exact + suffix) for suffix in ("", "/again"))

    def ask(with_id: str) -> Ask:
        text = warning + approval_text(name, arguments)
        return Ask(Request("approval", call.task.agent, text, with_id, (), name, arguments))

    if not asked or asked.request_id not in (first_id, second_id):
        return ask(first_id)
    if (response := response_to(call, asked)) and not response.approved:
        denial = f"The participant did not approve this call. {response.text}"
        return Done("denied", call.untrusted(denial.strip()))
    if doubts.keys and not asked.text.startswith((_INTERRUPTED, _UNDER_WAY)):
        return ask(second_id)  # Whoever said yes did not know of the doubt.
    return None if response else Ask(asked)
