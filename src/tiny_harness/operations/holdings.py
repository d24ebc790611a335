"""Finding all the tasks that hold something of one user.

An agent that does not trust its caller takes that agent for the user. Its tasks can be found only through the
tasks above them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import BaseModel

from tiny_harness.config.values import is_valid_id
from tiny_harness.errors import HarnessError
from tiny_harness.operations.chains import child_of, opened_by
from tiny_harness.operations.fleet import Fleet, Found, Member
from tiny_harness.task.calls import Call
from tiny_harness.task.task import Task
from tiny_harness.task.timeline import TimelineEntry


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


@dataclass(frozen=True)
class Subject:
    user_id: str
    task_ids: Sequence[str]
    """Sub-tasks that an erasure somewhere else has named."""

    @classmethod
    async def of(cls, fleet: Fleet, user_id: str, task_ids: Sequence[str]) -> Self:
        if any(member.id == user_id for member in fleet.members):
            raise HarnessError(
                f"{user_id} is an agent, and its sub-tasks are those of many users. Name a user."
            )
        for task_id in task_ids:
            if any([await _is_erased(member, task_id) for member in fleet.members]):
                continue
            task = (await fleet.locate(task_id)).task
            if not (task.user_id == user_id or (task.budget.ancestors and task.user_id == task.reporter)):
                raise HarnessError(f"The task {task_id} works for somebody else. Leave it out.")
        return cls(user_id, task_ids)


@dataclass
class Held:
    """What is needed of a task that is the user's. There may be very many."""

    member: Member
    id: str
    is_unfinished: bool
    leads_to: list[str] = field(default_factory=list[str])
    deleted_children: list[tuple[Member, str]] = field(default_factory=list[tuple[Member, str]])
    """Their audit entries have outlived them."""
    unknown_calls: list[UnknownCall] = field(default_factory=list[UnknownCall])
    out_of_reach: list[Leftover] = field(default_factory=list[Leftover])
    is_winding_up: bool = False
    obstacle: str = ""


async def holdings(fleet: Fleet, subject: Subject) -> list[Held]:
    """Each task comes after those that it leads to."""
    walk = _Walk(fleet, subject.user_id)
    for member in fleet.chosen:
        for task_id in (*subject.task_ids, *await member.store.search.of_user(subject.user_id)):
            if task_id not in walk.seen and (found := await member.find(task_id)):
                await walk.visit(found)
    return walk.held


async def _is_erased(member: Member, task_id: str) -> bool:
    entries = await member.store.audit.of(task_id) if task_id and is_valid_id(task_id) else ()
    return any(entry.event == "erased" for entry in entries)


class _Walk:
    def __init__(self, fleet: Fleet, user_id: str) -> None:
        self._fleet, self._user_id = fleet, user_id
        self._conversations: set[str] = set()
        self.seen: set[str] = set()
        self.held: list[Held] = []

    async def visit(self, found: Found) -> None:
        member, task = found
        if task.id in self.seen:
            return
        self.seen.add(task.id)
        held = Held(member, task.id, not task.state.terminal, await self._visit_conversation(found))
        for call in task.calls.values():
            if child := await child_of(self._fleet, task, call):
                await self._visit_below(held, child)
                continue
            held.is_winding_up |= call.is_open
            if call.is_unknown:
                held.unknown_calls.append(
                    UnknownCall(agent=member.id, task_id=task.id, tool=call.tool, key=call.key)
                )
            if call.entry.kind == "delegation" and not call.reused:
                await self._note_missing(held, task, call)
        self.held.append(held)

    async def _visit_below(self, held: Held, found: Found) -> None:
        await self.visit(found)
        held.leads_to.append(found.task.id)

    async def _visit_conversation(self, child: Found) -> list[str]:
        """It also has the children of tasks that were deleted earlier."""
        member, task = child
        if task.user_id == self._user_id or task.conversation.key in self._conversations:
            return []
        self._conversations.add(task.conversation.key)
        ids: list[str] = []
        for task_id in await member.store.search.in_conversation(task):
            other = None if task_id in self.seen else await member.find(task_id)
            if other and other.task.user_id == task.user_id:
                await self.visit(other)
                ids.append(task_id)
        return ids

    async def _note_missing(self, held: Held, task: Task, call: Call) -> None:
        peer_id, child_id = call.entry.name, call.sub_task and call.sub_task.task_id
        if peer_id in self._fleet.unavailable:
            held.obstacle = f"It leads to a task at {peer_id}, which could not be reached."
        elif not (peer := self._member_for(held.member, peer_id)):
            reason = f"{held.member.id} asked it. Have it erased there: with --task, if that is tiny-harness."
            held.out_of_reach.append(Leftover(agent=peer_id, task_id=child_id, reason=reason))
        elif child_id and not await _is_erased(peer, child_id):
            held.deleted_children.append((peer, child_id))
            for number, entry in enumerate(call.entry.children):
                if entry.kind == "delegation":
                    await self._visit_orphan(held, peer, task.user_id, f"{child_id}.{number}", entry)

    async def _visit_orphan(
        self, held: Held, parent: Member, user_id: str, message_id: str, entry: TimelineEntry
    ) -> None:
        """The child of a task that has been deleted."""
        member = self._member_for(parent, entry.name)
        task_id = member and await opened_by(member, parent.id, [user_id, held.member.id], message_id)
        if found := member and task_id and await member.find(task_id):
            await self._visit_below(held, found)
        elif not member or any(below.kind == "delegation" for below in entry.children):
            reason = f"{parent.id} asked it, in a task that has been deleted. The way on from there is lost."
            held.out_of_reach.append(Leftover(agent=entry.name, reason=reason))

    def _member_for(self, parent: Member, peer_id: str) -> Member | None:
        """A peer elsewhere may have the id of a member."""
        urls = {
            entry.url.rstrip("/") for entry in parent.settings.agents if entry.id == peer_id and entry.url
        }
        named = (member for member in self._fleet.members if member.id == peer_id)
        return next((each for each in named if urls <= {each.settings.base_url}), None)
