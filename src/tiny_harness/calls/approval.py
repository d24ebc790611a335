"""Asking a person before a call is made."""

import hashlib
import json
from uuid import NAMESPACE_URL, uuid5

from tiny_harness.calls.context import Ask, CallContext, Done
from tiny_harness.task.requests import Request, Response, approval_text
from tiny_harness.task.transcript import JsonObject


def fingerprint_of(full_name: str, arguments: JsonObject) -> str:
    return hashlib.sha256(f"{full_name} {_exact(arguments)}".encode(errors="replace")).hexdigest()


def request_id(call: CallContext, subject: str) -> str:
    return str(uuid5(NAMESPACE_URL, f"{call.task.id}/{call.number}/{subject}"))


def response_to(call: CallContext, request: Request) -> Response | None:
    response = call.record.response
    return response if response and response.request_id == request.request_id else None


def require_approval(
    call: CallContext, name: str, arguments: JsonObject, fingerprint: str, *, by_rule: bool, repeats: bool
) -> Ask | Done | None:
    """None once the call may be made. It `repeats` one that may already have taken effect."""
    if not (by_rule or repeats or call.record.request):
        return None
    warning = "The same call was interrupted and may already have taken effect. " if repeats else ""
    text = warning + approval_text(name, arguments)
    # The id covers the exact tool, so a yes does not carry over to another that takes its name.
    request = Request("approval", call.task.agent, text, request_id(call, fingerprint), (), name, arguments)
    if (response := response_to(call, request)) is None:
        return Ask(request)
    if response.approved:
        return None
    return Done(
        "denied", call.untrusted(f"The participant did not approve this call. {response.text}".strip())
    )


def _exact(arguments: JsonObject) -> str:
    return json.dumps(arguments, ensure_ascii=False, sort_keys=True)
