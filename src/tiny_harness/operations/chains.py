"""Following delegations from one agent's store to another's.

A link counts only if both ends name each other. A foreign peer or a caller can claim any id, and must not
bring somebody else's task into a chain that is then shown or erased.
"""

from collections.abc import Sequence
from contextlib import suppress

from tiny_harness.operations.fleet import Fleet, Found, Member
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task.calls import Call
from tiny_harness.task.task import Task
from tiny_harness.task.timeline import copy_settlements


async def child_of(fleet: Fleet, parent: Task, call: Call) -> Found | None:
    if call.entry.kind != "delegation" or call.reused:
        return None
    message_id = f"{parent.id}.{call.number}"
    for member in sorted(fleet.members, key=lambda member: member.id != call.entry.name):
        task_id = (
            call.sub_task.task_id
            if call.sub_task
            else await opened_by(member, parent.agent, [parent.user_id], message_id)
        )
        found = await member.find(task_id) if task_id else None
        if found and await member.store.search.first_message_id(found.task.id) == message_id:
            return found
    return None


async def parent_of(fleet: Fleet, child: Found) -> Found | None:
    """Of a sub-task's retry, it is the sub-task."""
    if child.task.retry_of and child.task.budget.ancestors:
        return await child.member.find(child.task.retry_of)
    parent_id, _, number = (await child.member.store.search.first_message_id(child.task.id)).partition(".")
    for member in fleet.members if child.task.budget.ancestors else ():
        if parent := await member.find(parent_id):
            calls = [call for call in parent.task.calls.values() if str(call.number) == number]
            found = await child_of(fleet, parent.task, calls[0]) if calls else None
            return parent if found and found.task.id == child.task.id else None
    return None


async def top_of(fleet: Fleet, found: Found) -> Found:
    while parent := await parent_of(fleet, found):
        found = parent
    return found


async def with_settlements(fleet: Fleet, found: Found) -> Found:
    """A parent keeps its child as it last saw it. This stores that the child's unknown calls are settled."""
    member, task = found
    settled: dict[int, Task] = {}
    for call in (task.calls[number] for number in task.unknown_calls):
        child = None if call.is_open or call.is_unknown else await child_of(fleet, task, call)
        if child and not (below := (await with_settlements(fleet, child)).task).unknown_calls:
            settled[call.number] = below

    def note(task: Task) -> None:
        for number, below in settled.items():
            copy_settlements((each.entry for each in below.calls.values()), task.calls[number].entry.children)
            if sub_task := task.calls[number].sub_task:
                sub_task.troubles = tuple(each for each in sub_task.troubles if each != "unknown")

    with suppress(UnknownTask):
        return Found(member, await member.store.change(task.id, note)) if settled else found
    return found


async def opened_by(member: Member, agent: str, users: Sequence[str], message_id: str) -> str | None:
    """The task that an agent's request made. The member may or may not have believed who the user is."""
    for user_id in (*users, agent):
        if task_id := await member.store.task_with(agent, message_id, user_id):
            return task_id
    return None
