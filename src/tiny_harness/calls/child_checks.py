"""When a child that goes on is checked next, and when we stop asking."""

import time

from a2a.utils.errors import TaskNotFoundError

from tiny_harness.calls.context import CallContext, Done, Wait
from tiny_harness.peers.errors import PeerError
from tiny_harness.peers.peer import Peer
from tiny_harness.task.states import CallState
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

MISSING_SECONDS = 300
"""How long nothing may be served at a peer's address. A gateway also says that during a restart."""


async def after_answer(call: CallContext, peer: Peer) -> Wait:
    if call.delegation.failing_since:
        await call.change(lambda task: task.call(call.number).open_delegation.note_success())
    return Wait(_pause(call, peer))


async def after_failure(call: CallContext, peer: Peer, error: PeerError) -> Done | Wait:
    if isinstance(error.answer, TaskNotFoundError):
        return Done("unknown", f"{peer.id} no longer knows the task. It may have done the work.")
    if call.agent.stopping.is_set():  # A peer in this process stops with us.
        return Wait(0)
    await call.change(lambda task: task.call(call.number).open_delegation.note_failure(missing=error.missing))
    if (since := call.delegation.missing_since) and time.time() - since >= MISSING_SECONDS:
        log.warning("%s", text := f"{peer.id} is no longer at its address: {error}.")
        return Done("unknown", call.untrusted(f"{text} It may have done the work."))
    log.warning("%s did not answer about its task, and will be asked again: %s", peer.id, error)
    return Wait(max(_pause(call, peer), error.retry_after or 0))


def has_stood_still(call: CallContext) -> bool:
    changed_at = call.delegation.changed_at
    return bool(changed_at) and time.time() - changed_at >= MISSING_SECONDS


def _pause(call: CallContext, peer: Peer) -> float:
    delegation, parked = call.delegation, call.record.state is CallState.ASKING
    waiting = call.record.waiting
    seconds = delegation.next_check(peer.entry.follow_interval, parked=parked, waiting=waiting)
    if parked or (waiting and not delegation.failing_since):
        return peer.parked.join(call.id, seconds)
    return peer.unanswered.join(call.id, seconds) if delegation.failing_since else seconds
