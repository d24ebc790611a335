"""A delegation as a call: its approval, its retries and its end. `child_client` has the A2A side."""

import time
from uuid import NAMESPACE_URL, uuid5

from tiny_harness.agent.builtins import peer_tool_name
from tiny_harness.calls.approval import fingerprint_of, require_approval
from tiny_harness.calls.child_client import ChildClient
from tiny_harness.calls.context import CallContext, Done, Next, Wait
from tiny_harness.peers.peer import Peer, PeerError
from tiny_harness.task.delegation import DelegationRecord
from tiny_harness.task.states import CallState
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

_WITHDRAW_SECONDS = 3600


async def delegate(call: CallContext, peer: Peer, arguments: JsonObject) -> Next:
    try:
        untried = not (call.record.in_doubt or call.record.sub_task)
        if untried and (held := await _begin(call, peer, arguments)):
            return held
        return await ChildClient(call, peer).make(str(arguments["request"]))
    except PeerError as error:
        maybe_happened = error.maybe_delivered and call.record.state is CallState.RUNNING
        retry = call.retry(maybe_happened=maybe_happened, retry_after=error.retry_after)
        if error.transient and retry:
            return retry
        log.warning("%s", text := f"{peer.id} could not be asked: {error}.")
        return Done("unknown" if maybe_happened else "error", call.untrusted(text))


async def withdraw(call: CallContext) -> Wait | None:
    """The task has ended, so its child must too. None once that is done."""
    record, child = call.record.under_way, None
    if peer := call.agent.peers.get(peer_tool_name(record.peer)):
        try:
            child = await ChildClient(call, peer).withdraw()
        except PeerError as error:
            waited = time.time() - call.task.status.at
            if waited < _WITHDRAW_SECONDS:
                return Wait(max(1, waited / 2, error.retry_after or 0))
            log.warning("gave up canceling the task at %s: %s", peer.id, error)

    def close(task: Task) -> None:
        if child:
            task.call(call.number).note_child(child)
        task.call(call.number).close()

    await call.change(close)
    trace_end(call, record)
    return None


def trace_end(call: CallContext, record: DelegationRecord) -> None:
    entry = call.record.entry
    call.agent.tracing.delegation_ended(
        record.trace,
        name=peer_tool_name(record.peer),
        peer_id=record.peer,
        call_id=call.record.tool_call.id,
        context_id=call.task.context_id,
        outcome=entry.outcome or "error",
        started_at=entry.started_at,
        ended_at=time.time(),
    )


async def _begin(call: CallContext, peer: Peer, arguments: JsonObject) -> Next | None:
    """Store the delegation before anything is sent, so that a crash cannot hide a child."""
    if reason := call.task.budget.too_deep(hops=1):
        return Done("error", call.untrusted(reason))
    name = call.record.tool_call.name
    fingerprint = fingerprint_of(name, arguments)
    repeats = bool(await call.key_in_doubt(fingerprint))
    if held := require_approval(call, name, arguments, fingerprint, by_rule=False, repeats=repeats):
        return held
    await peer.client()  # No doubt arises from a card that cannot be fetched.
    trace = call.agent.tracing.begin_child(call.task.trace)
    delegation = DelegationRecord(peer=peer.id, context_id=_context_at(call.task, peer), trace=trace)

    def start(task: Task) -> None:
        record = task.call(call.number)
        record.start(fingerprint, record.key, repeatable=False)
        record.delegation = record.delegation or delegation
        entry = record.entry
        entry.kind, entry.name, entry.request = "delegation", peer.id, str(arguments["request"])[:200]

    await call.change(start)
    return None


def _context_at(task: Task, peer: Peer) -> str:
    """The conversation's own context at that peer."""
    ours = uuid5(NAMESPACE_URL, f"{task.conversation.key}/{task.agent}/{peer.id}")
    return task.conversation.peer_contexts.get(peer.id, str(ours))
