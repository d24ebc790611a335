"""Erasing a user at every agent.

A task is deleted only after all the tasks that were found through it. So whatever a crash leaves can still be
found from the user's id, and the erasure can be run again.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from pydantic import BaseModel

from tiny_harness.operations.chains import child_of
from tiny_harness.operations.changes import AlreadyEnded, cancel_task
from tiny_harness.operations.fleet import Fleet, Found, Member, NoSuchTask, Operator
from tiny_harness.task.calls import Call

WINDING_UP_SECONDS = 15
"""For canceled tasks to stop their foreign children and check their calls."""
_LOOK_SECONDS = 0.25


class Leftover(BaseModel):
    """Something of the user's that may remain."""

    agent: str
    task_id: str | None = None
    reason: str


class UnknownCall(BaseModel):
    agent: str
    task_id: str
    tool: str
    key: str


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


@dataclass
class _Held:
    """What is needed of a task that is the user's. There may be very many."""

    member: Member
    id: str
    is_unfinished: bool
    leads_to: list[str] = field(default_factory=list[str])
    unknown_calls: list[UnknownCall] = field(default_factory=list[UnknownCall])
    out_of_reach: list[Leftover] = field(default_factory=list[Leftover])
    is_winding_up: bool = False
    obstacle: str = ""


async def plan_erasure(fleet: Fleet, user_id: str) -> Erasure:
    held = await _Gathering(fleet, user_id).run()
    return _report(fleet, held, sum(each.is_unfinished for each in held), [])


async def erase_user(fleet: Fleet, user_id: str, by: Operator) -> Erasure:
    held, canceled = await _stop(fleet, user_id, by)
    kept: dict[str, Leftover] = {}
    for each in held:
        if reason := _reason_to_keep(each, kept):
            kept[each.id] = Leftover(agent=each.member.id, task_id=each.id, reason=reason)
        else:
            await each.member.store.deletion.erase(each.id, user_id, by.entry("erased", _remarks(each)))
    for member in dict.fromkeys([*fleet.chosen, *(each.member for each in held)]):
        await member.store.spending.forget(user_id)
        if count := await member.store.audit.forget(user_id):
            await member.store.audit.add(by.entry("erased", f"A user was taken out of {count} entries."))
        await member.store.deletion.leave_no_trace()
    erased = [each for each in held if each.id not in kept]
    for member in fleet.chosen:
        for task_id in set(await member.store.search.of_user(user_id)) - kept.keys():
            kept[task_id] = Leftover(agent=member.id, task_id=task_id, reason="It was made meanwhile.")
    report = _report(fleet, erased, canceled, [*kept.values()])
    report.erased = not report.kept
    return report


async def _stop(fleet: Fleet, user_id: str, by: Operator) -> tuple[list[_Held], int]:
    """Cancel the user's tasks until no more appear. Returns them all, and how many were canceled."""
    canceled, deadline = set[str](), anyio.current_time() + WINDING_UP_SECONDS
    while True:
        held = await _Gathering(fleet, user_id).run()
        if (
            not any(each.is_unfinished or each.is_winding_up for each in held)
            or anyio.current_time() > deadline
        ):
            return held, len(canceled)
        # Parents first, so that no model hears of a canceled child and acts on that.
        for each in reversed(held):
            if each.is_unfinished and (found := await each.member.find(each.id)):
                canceled.add(each.id)
                with suppress(AlreadyEnded, NoSuchTask):
                    await cancel_task(found, by)
        await anyio.sleep(_LOOK_SECONDS)


class _Gathering:
    def __init__(self, fleet: Fleet, user_id: str) -> None:
        self._fleet, self._user_id = fleet, user_id
        self._seen: set[str] = set()
        self._conversations: set[str] = set()
        self._held: list[_Held] = []

    async def run(self) -> list[_Held]:
        """Each task comes after those that it leads to."""
        for member in self._fleet.chosen:
            for task_id in await member.store.search.of_user(self._user_id):
                if task_id not in self._seen and (found := await member.find(task_id)):
                    await self._visit(found)
        return self._held

    async def _visit(self, found: Found, *, is_child: bool = False) -> None:
        member, task = found
        if task.id in self._seen:
            return
        self._seen.add(task.id)
        held = _Held(member, task.id, is_unfinished=not task.state.terminal)
        held.leads_to += await self._visit_conversation(found) if is_child else []
        for call in task.calls.values():
            if child := await child_of(self._fleet, task, call):
                await self._visit(child, is_child=True)
                held.leads_to.append(child.task.id)
            else:
                self._note(held, call)
        self._held.append(held)

    async def _visit_conversation(self, child: Found) -> list[str]:
        """A peer that was not told the user also has the children of tasks that were deleted earlier."""
        member, task = child
        if task.user_id == self._user_id or task.conversation.key in self._conversations:
            return []
        self._conversations.add(task.conversation.key)
        ids: list[str] = []
        for task_id in await member.store.search.in_conversation(task):
            other = None if task_id in self._seen else await member.find(task_id)
            if other and other.task.user_id == task.user_id:
                await self._visit(other)
                ids.append(task_id)
        return ids

    def _note(self, held: _Held, call: Call) -> None:
        """Of a call that has no child in our stores."""
        held.is_winding_up |= call.is_open
        if call.is_unknown:
            held.unknown_calls.append(
                UnknownCall(agent=held.member.id, task_id=held.id, tool=call.tool, key=call.key)
            )
        if call.entry.kind != "delegation" or call.reused:
            return
        peer, task_id = call.entry.name, call.sub_task and call.sub_task.task_id
        if peer in self._fleet.unavailable:
            held.obstacle = f"It leads to a task at {peer}, which could not be reached."
        elif not self._is_member(held.member, peer):
            reason = f"It was asked by {held.member.id}, and is not among these agents. Erase it there."
            held.out_of_reach.append(Leftover(agent=peer, task_id=task_id, reason=reason))

    def _is_member(self, parent: Member, peer_id: str) -> bool:
        """If it is, its task has been deleted already. A peer elsewhere may have the id of a member."""
        urls = [entry.url for entry in parent.settings.agents if entry.id == peer_id]
        return any(
            member.id == peer_id and all(url is None or _is_at(member, url) for url in urls)
            for member in self._fleet.members
        )


def _is_at(member: Member, url: str) -> bool:
    return url.rstrip("/") == member.settings.base_url


def _reason_to_keep(held: _Held, kept: dict[str, Leftover]) -> str:
    if held.is_unfinished or held.is_winding_up:
        return "It is still canceling or checking its calls, which needs the service to be running."
    return held.obstacle or next((f"It leads to {each}." for each in held.leads_to if each in kept), "")


def _remarks(held: _Held) -> str | None:
    """They outlive a crash that loses the report."""

    def each() -> Iterator[str]:
        yield from (f"Not erased: the task {at.task_id or '?'} at {at.agent}." for at in held.out_of_reach)
        yield from (
            f"The outcome of {call.tool} with key {call.key} is unknown." for call in held.unknown_calls
        )

    return " ".join(each()) or None


def _report(fleet: Fleet, held: list[_Held], unfinished: int, kept: list[Leftover]) -> Erasure:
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
