"""Erasing a user at every agent.

A task is deleted only after all the tasks that were found through it. So whatever a crash leaves can still be
found from the user's id, and the erasure can be run again.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import anyio
from pydantic import BaseModel

from tiny_harness.operations.changes import AlreadyEnded, cancel_task
from tiny_harness.operations.fleet import Fleet, NoSuchTask, Operator
from tiny_harness.operations.holdings import Held, Leftover, Subject, UnknownCall, holdings

WINDING_UP_SECONDS = 15
"""For canceled tasks to stop their foreign children and check their calls."""
_LOOK_SECONDS = 0.25


class Erasure(BaseModel):
    """What was erased or, before that, what would be."""

    erased: bool = False
    """Whether all that is within reach is gone."""
    tasks: dict[str, int]
    """How many, at each agent."""
    unfinished: int
    """How many of them were canceled first."""
    unknown_calls: list[UnknownCall]
    """Nobody can settle them afterwards."""
    out_of_reach: list[Leftover]
    """Running it again would not help."""
    kept: list[Leftover]
    """Run it again for these."""


async def plan_erasure(fleet: Fleet, subject: Subject) -> Erasure:
    held = await holdings(fleet, subject)
    return _report(fleet, held, sum(each.is_unfinished for each in held), [])


async def erase_user(fleet: Fleet, subject: Subject, by: Operator) -> Erasure:
    user_id, (held, canceled) = subject.user_id, await _stop(fleet, subject, by)
    kept: dict[str, Leftover] = {}
    for each in held:
        if reason := _reason_to_keep(each, kept):
            kept[each.id] = Leftover(agent=each.member.id, task_id=each.id, reason=reason)
            continue
        for member, task_id in each.deleted_children:
            await member.store.audit.forget_task(task_id, user_id)
        await each.member.store.deletion.erase(each.id, user_id, by.entry("erased", _remarks(each)))
    reached = [
        *(each.member for each in held),
        *(member for each in held for member, _ in each.deleted_children),
    ]
    for member in dict.fromkeys([*fleet.chosen, *reached]):
        if await member.store.spending.forget(user_id) + await member.store.audit.forget(user_id):
            await member.store.audit.add(by.entry("erased", "A user's spending and earlier entries."))
        await member.store.deletion.leave_no_trace()
    erased = [each for each in held if each.id not in kept]
    for member in fleet.chosen:
        for task_id in set(await member.store.search.of_user(user_id)) - kept.keys():
            kept[task_id] = Leftover(agent=member.id, task_id=task_id, reason="It was made meanwhile.")
    report = _report(fleet, erased, canceled, [*kept.values()])
    report.erased = not report.kept
    return report


async def _stop(fleet: Fleet, subject: Subject, by: Operator) -> tuple[list[Held], int]:
    """Cancel the user's tasks until no more appear. Returns them all, and how many were canceled."""
    canceled, deadline = set[str](), anyio.current_time() + WINDING_UP_SECONDS
    while True:
        held = await holdings(fleet, subject)
        is_quiet = not any(each.is_unfinished or each.is_winding_up for each in held)
        if is_quiet or anyio.current_time() > deadline:
            return held, len(canceled)
        # Parents first, so that no model hears of a canceled child and acts on that.
        for each in reversed(held):
            if each.is_unfinished and (found := await each.member.find(each.id)):
                canceled.add(each.id)
                with suppress(AlreadyEnded, NoSuchTask):
                    await cancel_task(found, by)
        await anyio.sleep(_LOOK_SECONDS)


def _reason_to_keep(held: Held, kept: dict[str, Leftover]) -> str:
    if held.is_unfinished or held.is_winding_up:
        return "It is still canceling or checking its calls, which needs the service to be running."
    return held.obstacle or next((f"It leads to {each}." for each in held.leads_to if each in kept), "")


def _remarks(held: Held) -> str | None:
    """They outlive a crash that loses the report."""

    def each() -> Iterator[str]:
        yield from (f"Not erased: the task {at.task_id or '?'} at {at.agent}." for at in held.out_of_reach)
        yield from (
            f"The outcome of {call.tool} with key {call.key} is unknown." for call in held.unknown_calls
        )

    return " ".join(each()) or None


def _report(fleet: Fleet, held: list[Held], unfinished: int, kept: list[Leftover]) -> Erasure:
    return Erasure(
        tasks=dict(sorted(Counter(each.member.id for each in held).items())),
        unfinished=unfinished,
        unknown_calls=[call for each in held for call in each.unknown_calls],
        out_of_reach=[
            *(Leftover(agent=agent, reason="You are not among its operators.") for agent in fleet.off_limits),
            *(leftover for each in held for leftover in each.out_of_reach),
        ],
        kept=[*(Leftover(agent=agent, reason=cause) for agent, cause in fleet.unsearched.items()), *kept],
    )
