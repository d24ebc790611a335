"""The open requests of all approvers, and a decision that needs no role."""

import anyio.to_thread

from tiny_harness import approval_service
from tiny_harness.agent.plugins.loading import load_plugins, screen_of
from tiny_harness.agent.screens.screen import Refused
from tiny_harness.errors import HarnessError
from tiny_harness.operations.fleet import Fleet, Member
from tiny_harness.task.approvals import Approval, Decision
from tiny_harness.task.decisions import AlreadyDecided
from tiny_harness.task.edits import BadEdit
from tiny_harness.task.people import Participant


async def list_approvals(fleet: Fleet) -> list[Approval]:
    """The oldest first."""
    found: list[Approval] = []
    for member in fleet.chosen:
        found += (page := await member.store.approvals.page(None, after=None)).approvals
        while page.has_more:
            found += (page := await member.store.approvals.page(None, after=found[-1].id)).approvals
    return sorted(found, key=lambda approval: approval.asked_at)


async def decide_approval(fleet: Fleet, approval_id: str, decision: Decision, by: Participant) -> None:
    for member in fleet.chosen:
        if await member.store.approvals.find(approval_id) and await _decide(
            member, approval_id, decision, by
        ):
            return
    fleet.require_all(f"No request {approval_id} was found. ")
    raise HarnessError(f"There is no request {approval_id}. `approvals list` shows the open ones.")


async def _decide(member: Member, approval_id: str, decision: Decision, by: Participant) -> bool:
    """False if its task has just been deleted."""
    has_words = decision.text or decision.arguments
    plugins = await anyio.to_thread.run_sync(load_plugins, member.settings) if has_words else ()
    on_message = screen_of(member.settings, plugins, "on_message")
    async with member.waking() as wake:
        try:
            wake(
                await approval_service.decide(member.store, approval_id, decision, by, "command", on_message)
            )
        except approval_service.OwnRequest:
            raise HarnessError(f"The request is {by.id}'s own, so somebody else must decide it.") from None
        except approval_service.UnknownApproval:
            return False
        except (AlreadyDecided, BadEdit, Refused) as error:
            raise HarnessError(str(error)) from None
    return True
