"""Asking a person before a call is made."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from uuid import NAMESPACE_URL, uuid4, uuid5

from tiny_harness.agent.screens.screen import Screening
from tiny_harness.agent.tools.tool import Rule, ToolUse
from tiny_harness.calls.context import Ask, CallContext, Done
from tiny_harness.calls.repeats import Doubts, Fingerprint
from tiny_harness.config.approvals import ApprovalRule
from tiny_harness.task.approvals import Terms
from tiny_harness.task.files import Attachment
from tiny_harness.task.requests import MAX_NESTING, Request, Response, approval_text, nests_too_deep
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject

_INTERRUPTED = "The same call was interrupted and may already have taken effect. "
_NOT_SHOWN = "The call did not run. It needs the user's approval, and has text that they may not be shown."
_UNDER_WAY = "The same call is still under way and may already have taken effect. "
_FINISHED = "The same call has already taken effect, and this would repeat it. "
_FORGOTTEN = (
    "This is a retry of a task that has been deleted, so the same call may already have taken effect. "
)


@dataclass(frozen=True)
class Proposal:
    """A call as it would be made now."""

    use: ToolUse
    fingerprint: Fingerprint
    own: JsonObject
    """The arguments of the model, or of the approver who edited them."""
    bound: JsonObject
    """Those that come from the user."""
    schema: JsonObject
    """Of `own`."""
    files: Mapping[str, Attachment]
    """Those that the arguments name."""


def request_id(call: CallContext, subject: str) -> str:
    return str(uuid5(NAMESPACE_URL, f"{call.task.id}/{call.number}/{subject}"))


def response_to(call: CallContext, request: Request) -> Response | None:
    response = call.record.response
    return response if response and response.request_id == request.request_id else None


async def require_approval(
    call: CallContext, proposal: Proposal, rules: Sequence[Rule], doubts: Doubts
) -> Ask | Done | None:
    """Ask for approval, or refuse the call. None means that it may be made.

    This runs each time that the call is taken up, so a yes must still fit the call and the current rules.
    """
    warning = _warning(doubts)
    rule = await call.agent.toolbox.rule_for(rules, proposal.use)
    if warning and not (rule and rule.by is not None):
        rule = _rule_for_repeat(proposal.use.name, rules) or rule
    asked = call.record.request
    if not (rule or warning or asked):
        return None
    if nests_too_deep(proposal.own | proposal.bound):
        return Done(
            "error", f"The tool did not run. Arguments that nest over {MAX_NESTING} deep cannot be approved."
        )
    response = asked and response_to(call, asked)
    if response and not response.approved:
        return Done("denied", call.untrusted(_denial(call, response)))
    if response and rule and _is_edit_outdated(call, rule, rules):
        return Done("denied", "The call did not run, because its rule no longer allows that change.")
    if not (asked and _is_about(call, asked, proposal.fingerprint) and _satisfies_rule(call, rule)):
        return await _ask(call, proposal, rule, warning)
    is_warned = asked.text.startswith((_INTERRUPTED, _UNDER_WAY, _FINISHED, _FORGOTTEN))
    if (doubts.keys or doubts.finished) and not is_warned:
        return await _ask(call, proposal, rule, warning)  # Whoever said yes did not know of the doubt.
    if response and rule and (name := _raised_against(call, rule)):
        return Done("denied", f"The call did not run, because its rule lets no approver raise {name}.")
    return None if response else Ask(asked, call.record.terms)


def _warning(doubts: Doubts) -> str:
    causes = [
        (doubts.finished, _FINISHED),
        (doubts.keys, _INTERRUPTED),
        (doubts.under_way, _UNDER_WAY),
        (doubts.is_forgotten, _FORGOTTEN),
    ]
    return next((warning for cause, warning in causes if cause), "")


def _rule_for_repeat(tool: str, rules: Sequence[Rule]) -> ApprovalRule | None:
    """A repeat may pay twice. So if any rule of the tool names staff, they decide, whatever its `when`."""
    if not (staffed := [rule.settings for rule in rules if rule.settings.by is not None]):
        return None
    return ApprovalRule(
        tool=tool,
        by=tuple(dict.fromkeys(approver for rule in staffed for approver in rule.by or ())),
        expires=min((rule.expires for rule in staffed if rule.expires), default=None),
    )


def _is_edit_outdated(call: CallContext, rule: ApprovalRule, rules: Sequence[Rule]) -> bool:
    """Whether the call was edited under a rule that has since been replaced by one that allows less."""
    terms = call.record.terms
    if call.record.edited is None or terms is None or any(terms.rule == r.settings.digest for r in rules):
        return False
    return not (set(terms.editable) <= set(rule.editable) and set(rule.only_lower) <= set(terms.only_lower))


def _raised_against(call: CallContext, rule: ApprovalRule) -> str | None:
    """A number that was raised under another rule, and that this one lets no approver raise."""
    for name in call.record.raised:
        if name in rule.only_lower or (rule.by is not None and name not in rule.editable):
            return name
    return None


def _is_about(call: CallContext, asked: Request, fingerprint: Fingerprint) -> bool:
    """Whether the request showed exactly the call that would be made now."""
    if terms := call.record.terms:
        return fingerprint.is_exactly(terms.tool, asked.arguments)
    # In release 0.1, the id was what tied a request to its call.
    return asked.request_id in (request_id(call, fingerprint.exact + end) for end in ("", "/again"))


def _satisfies_rule(call: CallContext, rule: ApprovalRule | None) -> bool:
    """Whether the request will do for the rule that matches now, after any edit or reload."""
    record, terms = call.record, call.record.terms or Terms("")
    if rule is None or (rule.by is None and record.terms is None):  # Release 0.1 kept no terms.
        return True
    if not record.response:
        return terms.rule == rule.digest
    if rule.by in (None, terms.by):
        return True
    return record.responder is not None and call.task.audience(rule.by).admits(record.responder)


async def _ask(call: CallContext, proposal: Proposal, rule: ApprovalRule | None, warning: str) -> Ask | Done:
    # The user must see exactly what would run, so what a screen would change cannot be put to them.
    screen = None if rule and rule.by is not None else call.agent.on_answer
    if screen and not await Screening(screen, call.task.user).lets_through(proposal.own, "approval"):
        return Done("denied", _NOT_SHOWN)
    name, arguments, tool = proposal.use.name, proposal.own | proposal.bound, proposal.fingerprint.tool
    text = warning + approval_text(name, arguments)
    request = Request("approval", call.task.agent, text, str(uuid4()), (), name, arguments)
    terms = Terms(tool, warning=warning.strip())
    if rule:
        schema = proposal.schema if rule.editable else None
        expires_at = rule.expires and time.time() + rule.expires
        terms = Terms(
            tool, rule.digest, rule.by, rule.editable, schema, expires_at, terms.warning, rule.only_lower
        )
    # A file that a tool meant for the model alone is not shown to the user.
    shown = [file for file in proposal.files.values() if not (file.url or (file.is_private and not terms.by))]
    terms = replace(terms, files=tuple(replace(file, data=None) for file in shown))

    def keep_bound(task: Task) -> None:
        task.call(call.number).bound = proposal.bound

    return Ask(request, terms, also=keep_bound)


def _denial(call: CallContext, response: Response) -> str:
    record = call.record
    if record.verdicts.get(response.request_id or "") == "expired":
        return "The request for approval expired, so the call did not run."
    by_user = record.responder is None or record.responder.id == call.task.user_id
    who = "The participant" if by_user else "The approver"
    return f"{who} did not approve this call. {response.text}".strip()
