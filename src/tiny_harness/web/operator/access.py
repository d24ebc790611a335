"""Which agents a request may operate. Each agent's own `operators` decide."""

from contextlib import nullcontext
from functools import partial

from starlette.requests import Request

from tiny_harness.operations.fleet import Fleet, Member, Operator
from tiny_harness.task.people import is_among
from tiny_harness.web.identity import from_headers
from tiny_harness.web.limits import Refusal
from tiny_harness.web.state import CONTEXT, SPAN, RequestContext, Span


def admit(request: Request) -> tuple[Fleet, Operator]:
    _require_own_page(request)
    caller: RequestContext = request.scope[CONTEXT]
    span: Span = request.scope.get(SPAN) or Span([(caller.agent.settings, lambda: caller.agent)], True)
    members, unavailable, off_limits, by = list[Member](), dict[str, str](), list[str](), None
    for settings, running in span.agents:
        who = caller.participant if span.has_resolver else from_headers(settings.server, request)
        if not (who and is_among(who, settings.server.operators) and who.id == (by := by or who).id):
            off_limits.append(settings.agent.id)
        elif agent := running():
            members.append(Member(settings, agent.store, partial(nullcontext, agent.dispatcher.dispatch)))
        else:
            unavailable[settings.agent.id] = "It is not running."
    if by is None:
        raise Refusal(403, "These routes are for the people in [server] operators.")
    fleet = Fleet(members, request.query_params.get("agent"), unavailable, off_limits)
    if not fleet.chosen and fleet.unsearched:
        raise Refusal(503, "The agent is not running. Try again.", retry_after=1)
    if not fleet.chosen:
        raise Refusal(404, "You operate no agent with that id. Correct ?agent=, or leave it out.")
    return fleet, Operator(by, "route")


def _require_own_page(request: Request) -> None:
    """A foreign page could post with the operator's cookies, unless the request needs a preflight."""
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and is_foreign and media_type != "application/json":
        raise Refusal(403, "A page of another origin must send this with Content-Type: application/json.")
