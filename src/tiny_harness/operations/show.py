"""All that is stored of a task, or of its whole chain."""

from pydantic import BaseModel

from tiny_harness import wire
from tiny_harness.operations.chains import child_of, top_of, with_settlements
from tiny_harness.operations.fleet import Fleet, Found
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.calls import Call
from tiny_harness.task.model_calls import ModelCall
from tiny_harness.task.people import Participant
from tiny_harness.task.states import CallState, State
from tiny_harness.task.transcript import (
    Entry,
    JsonObject,
    Outcome,
    ToolCall,
    ToolResult,
    Trouble,
    Usage,
    calls_made,
)
from tiny_harness.task.troubles import troubles_of


class ShownChild(BaseModel):
    agent: str
    task_id: str
    state: str
    shown: "ShownTask | None" = None
    """In a tree, unless it is deleted or at an agent that is out of reach."""


class ShownCall(BaseModel):
    number: int
    id: str
    tool: str
    key: str
    late_result: str | None
    state: CallState
    outcome: Outcome | None
    settled: Outcome | None
    cause: str | None
    arguments: str
    """As the model wrote them."""
    edited: JsonObject | None
    bound: JsonObject
    result: str | None
    reused: str | None
    started_at: float
    ended_at: float | None
    sub_task: ShownChild | None


class ShownTask(BaseModel):
    task: JsonObject
    """In A2A's form."""
    user: Participant | None
    calls: list[ShownCall]
    transcript: list[Entry]
    audit: list[AuditEntry]
    id: str
    agent: str
    participant: str
    state: State
    status: str
    outcomes: list[Trouble]
    started_at: float
    updated_at: float
    usage: Usage
    own_usage: Usage
    model_calls: list[ModelCall]
    retry_of: str | None
    retried_as: str | None
    retry: "ShownTask | None"
    """In a tree, the task that `retried_as` names."""


async def show_task(fleet: Fleet, task_id: str, *, tree: bool = False) -> ShownTask:
    """With `tree`, it begins at the top of the chain that the task is in."""
    found = await fleet.locate(task_id)
    found = await with_settlements(fleet, await top_of(fleet, found) if tree else found)
    return await _show(fleet, found, tree=tree)


async def _show(fleet: Fleet, found: Found, *, tree: bool) -> ShownTask:
    member, task = found
    store = member.store
    snapshot = await store.queries.snapshot(task)
    entries = await store.conversations.placed_transcript(task.id)
    calls: list[ShownCall] = []
    for (_, call), (written, result) in zip(sorted(task.calls.items()), calls_made(entries), strict=False):
        known = call.sub_task
        child = known and ShownChild(agent=known.peer, task_id=known.task_id, state=known.state)
        if tree and (below := await child_of(fleet, task, call)):
            shown = await _show(fleet, below, tree=True)
            child = ShownChild(agent=shown.agent, task_id=shown.id, state=shown.state, shown=shown)
        calls.append(_shown_call(call, written, result, child))
    retry = await member.find(task.retried_as) if tree and task.retried_as else None
    return ShownTask(
        task=wire.to_json(wire.task_to_wire(snapshot._replace(url=member.settings.base_url))),
        user=task.user,
        calls=calls,
        transcript=[*entries.values()],
        audit=await store.audit.of(task.id),
        id=task.id,
        agent=task.agent,
        participant=task.reporter,
        state=task.state,
        status=task.status.text,
        outcomes=troubles_of(task),
        started_at=task.created_at,
        updated_at=task.status.at,
        usage=task.usage,
        own_usage=task.own_usage,
        model_calls=task.model_calls,
        retry_of=task.retry_of,
        retried_as=task.retried_as,
        retry=retry and await _show(fleet, retry, tree=True),
    )


def _shown_call(
    call: Call, written: ToolCall, result: ToolResult | None, child: ShownChild | None
) -> ShownCall:
    return ShownCall(
        number=call.number,
        id=written.id,
        tool=call.tool,
        key=call.key,
        late_result=call.late_result,
        state=call.state,
        outcome=call.entry.outcome,
        settled=call.entry.settled,
        cause=call.entry.cause,
        arguments=written.arguments,
        edited=call.edited,
        bound=call.bound,
        result=result and result.text,
        reused=call.reused,
        started_at=call.entry.started_at,
        ended_at=call.entry.ended_at,
        sub_task=child,
    )
