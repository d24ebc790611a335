"""A delegation as a call: its approval, its retries and its end. `child_client` has the A2A side."""

import time
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import asynccontextmanager
from uuid import NAMESPACE_URL, uuid5

from a2a import types as a2a

from tiny_harness import wire
from tiny_harness.agent.builtins import ASK_PEER_PARAMETERS, peer_tool_name
from tiny_harness.agent.screens.screen import Screening
from tiny_harness.agent.tools.arguments import named_files
from tiny_harness.calls import earlier, files
from tiny_harness.calls.approval import Proposal, require_approval
from tiny_harness.calls.child_client import ChildClient
from tiny_harness.calls.context import CallContext, Done, Next, Retry, Wait
from tiny_harness.calls.repeats import Fingerprint
from tiny_harness.config.agent import PeerSettings
from tiny_harness.config.secret_names import SECRET_NAME
from tiny_harness.peers.errors import PeerError
from tiny_harness.peers.peer import Peer
from tiny_harness.task.budget import Share
from tiny_harness.task.delegation import DelegationRecord, PeerAddress
from tiny_harness.task.files import Attachment
from tiny_harness.task.states import CallState
from tiny_harness.task.task import Task
from tiny_harness.task.timeline import MAX_TEXT
from tiny_harness.task.transcript import JsonObject, Usage
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.redaction import add_secrets

log = get_logger(__name__)

PUT_OFF_SECONDS = 300
"""How long a peer may ask us to come back later before that counts as a failure."""
_WITHDRAW_SECONDS = 3600


async def delegate(call: CallContext, peer: Peer, arguments: JsonObject) -> Next:
    # They are loaded only while the child may still have to be started.
    is_needed = "files" in arguments and not call.record.sub_task
    attached = await files.load(call, named_files(arguments, ASK_PEER_PARAMETERS) if is_needed else ())
    request = [a2a.Part(text=str(arguments["request"])), *map(wire.file_part, attached.values())]
    try:
        untried = not (call.record.in_doubt or call.record.sub_task)
        if untried and (held := await _begin(call, peer, arguments, attached)):
            return held
        return await ChildClient(call, peer).advance(request)
    except PeerError as error:
        return await _after_failed_send(call, peer, error)


async def abandon(call: CallContext) -> Next:
    """The peer's entry has left the settings, so its child is canceled and the model is told."""
    async with _peer_of(call) as peer:
        return await ChildClient(call, peer).give_up(f"{peer.id} is no longer among this agent's peers.")


async def withdraw(call: CallContext) -> Wait | None:
    """The task has ended, so its child must too. None once that is done."""
    delegation, child = call.delegation, None
    try:
        async with _peer_of(call) as peer:
            child = await ChildClient(call, peer).cancel()
    except PeerError as error:
        waited = time.time() - call.task.status.at
        if waited < _WITHDRAW_SECONDS:
            return Wait(max(1, waited / 2, error.retry_after or 0))
        log.warning("gave up canceling the task at %s: %s", delegation.peer, error)

    def close(task: Task) -> None:
        stored = task.call(call.number)
        if child:
            stored.note_child(child)
        stored.close()
        # The task ended before the peer's acknowledgement. With no child, the request may yet arrive.
        if child and stored.is_unknown:
            found = f"The request arrived, and the task at {delegation.peer} ended {child.sub_task.state}."
            stored.settle(f"{found} It may have done some or all of the work.", "check", happened=True)

    await call.change(close)
    trace_end(call, delegation)
    return None


def trace_end(call: CallContext, delegation: DelegationRecord) -> None:
    entry = call.record.entry
    call.agent.tracing.delegation_ended(
        delegation.trace,
        name=peer_tool_name(delegation.peer),
        peer_id=delegation.peer,
        call_id=call.record.tool_call.id,
        context_id=call.task.context_id,
        outcome=entry.outcome or "error",
        started_at=entry.started_at,
        ended_at=time.time(),
    )


async def _begin(
    call: CallContext, peer: Peer, arguments: JsonObject, attached: Mapping[str, Attachment]
) -> Next | None:
    """Store the delegation before anything is sent, so that a crash cannot hide a child."""
    if reason := call.task.budget.too_deep(hops=1):
        return Done("error", call.untrusted(reason))
    name = call.record.tool_call.name

    def as_written(given: JsonObject) -> Fingerprint:
        return Fingerprint.of(name, given, ASK_PEER_PARAMETERS, attached)

    fingerprint = as_written(arguments)
    if isinstance(doubts := await earlier.result_or_doubts(call, fingerprint, as_written), Done):
        return doubts
    proposal = Proposal(
        call.use(name, arguments, call.record.key), fingerprint, arguments, {}, ASK_PEER_PARAMETERS, attached
    )
    if held := await require_approval(call, proposal, call.agent.toolbox.delegation_rules[name], doubts):
        return held
    await peer.client()  # Before the call starts, so that a card that cannot be fetched leaves no doubt.
    shown = str(arguments["request"])
    if screen := call.agent.on_answer:  # Before it is shortened, which could cut a secret in half.
        shown = await Screening(screen, call.task.user).or_withheld(shown)
    trace = call.agent.tracing.begin_child(call.task.trace)
    dollars_today = await call.attempt.dollars_left_today()
    delegation = DelegationRecord(
        peer=peer.id, address=_address_of(peer.entry), context_id=_context_at(call.task, peer), trace=trace
    )

    def start(task: Task) -> None:
        record = task.call(call.number)
        record.start(fingerprint.plain, record.key, repeatable=False)
        if record.delegation is None:
            share = _share(task, call.agent.peers, dollars_today)
            record.delegation = delegation.model_copy(update={"share": share})
        entry = record.entry
        entry.kind, entry.name, entry.request = "delegation", peer.id, shown[:MAX_TEXT]

    return None if await call.start(start, call.record.key) else Wait(0)


def _share(task: Task, peer_tools: Collection[str], dollars_today: float | None) -> Share:
    """Divide what is left of the budget among the step's delegations that have not begun."""
    calls = [call for call in task.open_calls if call.tool_call.name in peer_tools]
    running = [
        (call.delegation.share or Share(), call.sub_task.usage if call.sub_task else Usage())
        for call in calls
        if call.delegation
    ]
    return task.budget.share(task.usage, running, len(calls) - len(running), dollars_today)


def _context_at(task: Task, peer: Peer) -> str:
    """The conversation's own context at that peer."""
    ours = uuid5(NAMESPACE_URL, f"{task.conversation.key}/{task.agent}/{peer.id}")
    return task.conversation.peer_contexts.get(peer.id, str(ours))


async def _after_failed_send(call: CallContext, peer: Peer, error: PeerError) -> Next:
    record = call.record
    maybe_happened = error.maybe_delivered and record.state is CallState.RUNNING
    if call.agent.stopping.is_set() and not error.is_final:  # A peer in this process stops with us.
        return Retry(0, maybe_happened=maybe_happened, uses_attempt=False)
    first_error = record.delegation.first_error if record.delegation else ""
    retry = (
        None if error.is_final else call.retry(maybe_happened=maybe_happened, retry_after=error.retry_after)
    )
    # A peer that says when to come back is restarting or busy. That is not a failure yet.
    if error.transient and error.retry_after and not error.maybe_delivered and call.age < PUT_OFF_SECONDS:
        retry = Retry(max(error.retry_after, call.age / 10), maybe_happened=False, uses_attempt=False)
    if not retry:
        # The later errors may only be those of looking for the child.
        cause = f"{first_error}. After that: {error}" if first_error not in ("", str(error)) else error
        log.warning("%s", text := f"{peer.id} could not be asked: {cause}.")
        return Done("unknown" if maybe_happened else "error", call.untrusted(text))
    log.warning("%s could not be asked, and is tried again in %.1f s: %s", peer.id, retry.seconds, error)
    if maybe_happened and not first_error:
        await call.change(lambda task: task.call(call.number).open_delegation.note_lost_send(str(error)))
    return retry


@asynccontextmanager
async def _peer_of(call: CallContext) -> AsyncGenerator[Peer]:
    """The call's peer. If its entry is gone, it is called where it was when the call began."""
    delegation, settings = call.delegation, call.agent.settings
    if peer := call.agent.peers.get(peer_tool_name(delegation.peer)):
        yield peer
        return
    url, token_env = delegation.address.url, delegation.address.token_env
    if any(entry.token_env == token_env and entry.url != url for entry in settings.agents):
        token_env = None  # The variable may hold another peer's token by now.
    entry = PeerSettings.model_construct(
        id=delegation.peer, url=url, token_env=token_env, headers=delegation.address.headers
    )
    peer = Peer(entry, settings)
    add_secrets([peer.token] if peer.token else [])
    async with peer.http:
        yield peer


def _address_of(entry: PeerSettings) -> PeerAddress:
    headers = {name: value for name, value in entry.headers.items() if not SECRET_NAME.search(name)}
    return PeerAddress(url=entry.url, token_env=entry.token_env, headers=headers)
