"""`tiny-harness approvals`. It goes to the store, so it needs no route and no role."""

import json
from typing import Annotated

from cyclopts import App, Parameter

from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target
from tiny_harness_supervisor.cli.terminal import print_json, printable

approvals = App(
    name="approvals",
    help="""List the calls that wait for approval, and decide them.

```
tiny-harness approvals list --config agents/
tiny-harness approvals approve ID --config agents/ --participant sam
tiny-harness approvals deny ID --config agents/ --text "It was used."
```
""",
)

ApprovalId = Annotated[str, Parameter(name="ID", help="The request's id, from `approvals list`.")]
Reason = Annotated[str | None, Parameter(help="Your reason, for the record.", allow_leading_hyphen=True)]


@approvals.command(name="list", sort_key=0)
async def list_(*, target: Target, as_json: flags.AsJson = False) -> None:
    """List the open requests of all approvers, the oldest first."""
    from tiny_harness.operations.approvals import list_approvals
    from tiny_harness_supervisor.cli.approval_views import print_approvals

    async with target.fleet() as fleet:
        (print_json if as_json else print_approvals)(await list_approvals(fleet))
        fleet.require_all()


@approvals.command(sort_key=1)
async def approve(
    approval_id: ApprovalId,
    /,
    *,
    target: Target,
    arguments: str | None = None,
    text: Reason = None,
    participant: flags.Operator = None,
) -> None:
    """Let a call run.

    Parameters
    ----------
    arguments
        The call's whole new set of arguments, as a JSON object. Only the editable ones may differ.
    """
    await _decide(target, approval_id, participant, approved=True, arguments=arguments, text=text)


@approvals.command(sort_key=2)
async def deny(
    approval_id: ApprovalId, /, *, target: Target, text: Reason = None, participant: flags.Operator = None
) -> None:
    """Refuse a call. The model is told so, with your reason."""
    await _decide(target, approval_id, participant, approved=False, arguments=None, text=text)


async def _decide(
    target: Target,
    approval_id: str,
    participant: str | None,
    *,
    approved: bool,
    arguments: str | None,
    text: str | None,
) -> None:
    from pydantic import TypeAdapter, ValidationError

    from tiny_harness.operations.approvals import decide_approval
    from tiny_harness.task.approvals import MAX_REASON, Decision
    from tiny_harness.task.transcript import JsonObject

    flags.checked_id("The request's id", approval_id)
    by = flags.operator(participant).participant
    try:
        edited = None if arguments is None else TypeAdapter(JsonObject).validate_json(arguments)
        json.dumps(edited, allow_nan=False)
    except ValueError:
        raise ConfigError(
            "--arguments must be a JSON object with all of the call's arguments, "
            """such as '{"order_id": "48214", "amount": 300}'."""
        ) from None
    try:
        decision = Decision(approved=approved, arguments=edited, text=text)
    except ValidationError:
        raise ConfigError(f"--text must be UTF-8 text of at most {MAX_REASON} characters.") from None
    async with target.fleet() as fleet:
        await decide_approval(fleet, approval_id, decision, by)
    print(printable(f"{'Approved' if approved else 'Denied'} {approval_id} as {by.id}."))
