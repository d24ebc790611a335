"""The A2A side of a delegation: start the child or look at it again, and bring our task up to date.

A ChildClient is made for one check of the child and keeps nothing afterwards, so a check can be repeated
after any crash. It stays on the child's stream for a moment, as most answer quickly. Then a push or a timer
brings the next check.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import cast

import anyio
from a2a import types as a2a
from a2a.client import ClientCallContext
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError

from tiny_harness import wire
from tiny_harness.calls.child_checks import after_answer, after_failure, has_stood_still
from tiny_harness.calls.child_files import collect
from tiny_harness.calls.child_push import register_push, remove_push
from tiny_harness.calls.child_screen import ChildScreen
from tiny_harness.calls.child_search import find_child
from tiny_harness.calls.context import CallContext, Done, Next, Wait
from tiny_harness.calls.earlier import with_tries
from tiny_harness.calls.files import with_bytes
from tiny_harness.concurrency import racing
from tiny_harness.peers.child import ChildTask
from tiny_harness.peers.errors import PeerError, Unreadable
from tiny_harness.peers.peer import Peer
from tiny_harness.store.files import StoredFile
from tiny_harness.task import progress
from tiny_harness.task.budget import Share
from tiny_harness.task.delegation import ChildSnapshot
from tiny_harness.task.files import Attachment
from tiny_harness.task.numbers import quote_large_numbers
from tiny_harness.task.people import USER_KEY
from tiny_harness.task.requests import UNKNOWN_REQUEST, Request
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject, Outcome
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.spans import trace_headers

log = get_logger(__name__)

Events = aclosing[AsyncGenerator[a2a.StreamResponse]]

_ACKNOWLEDGE_SECONDS = 1800
"""A peer that answers with a plain message acknowledges nothing until it is done."""
_ACKNOWLEDGE_GRACE_SECONDS = 3
_GATHER_SECONDS = 0.05
_LINGER_SECONDS = 1
_FOLLOW_SECONDS = 60
_WAKE_UP = "[The user has written again. Stop waiting, and report where things stand.]"
_MAX_UPDATES = 200
"""From one stream. Each may be stored, so a child that sends more is left until the next check."""


class ChildClient:
    def __init__(self, call: CallContext, peer: Peer) -> None:
        self._agent, self._peer, self._call = call.agent, peer, call
        sub_task = call.record.sub_task
        self._child = ChildTask(sub_task.task_id if sub_task else "", peer=peer.id, parent=call.task.agent)
        self._was_following, self._screen = False, ChildScreen(call)
        self._overspends = False
        """The child has taken a step since the user's daily limit was reached."""
        self._observing = anyio.Lock(fast_acquire=True)
        peer.parked.leave(call.id)
        peer.unanswered.leave(call.id)

    async def advance(self, request: Sequence[a2a.Part]) -> Next:
        """Raises PeerError only if no child is known."""
        call, child, peer = self._call, self._child, self._peer
        try:
            if child.task.id or (call.record.interrupted and await self._find_child()):
                await self._refresh()
            elif not await self._open(request):
                return Wait(0)
            if not (child.ended or call.task.state.terminal):
                await self._pass_responses_down()
                await self._arrange_updates()
                await self._wake_from_sleep()
            if fault := child.why_not_shown:
                return await self.give_up(f"{peer.id} asked for an approval that {fault}. It was not given.")
            if self._screen.withholds_request:
                return await self.give_up(f"{peer.id} asked something that the user may not be shown.")
            if self._overspends and not child.ended:
                return await self.give_up("The user has reached daily_cost_per_user.")
            if child.state == "UNSPECIFIED" and has_stood_still(call):
                return await self.give_up(f"The task at {peer.id} stays in a state that we do not know.")
            if not child.ended:
                # The limit on subscriptions already bounds what they cost, so the next one follows at once.
                wait = await after_answer(call, peer)
                return Wait(0) if self._was_following else wait
            files, note = await collect(peer, child.task)
            await remove_push(call, peer, child.task.id)
            done = await self._result()
            return replace(done, text=done.text + note, files=files)
        except (Unreadable, ValueError) as error:
            text = f"{peer.id} may have done the work, but its answer is unreadable: {error}."
            return Done("unknown", call.untrusted(text))
        except PeerError as error:
            if not child.task.id:
                raise
            return await after_failure(call, peer, error)

    async def give_up(self, reason: str) -> Next:
        """Cancel the child although our task goes on, and tell the model why."""
        call = self._call
        if call.record.request and not call.task.state.terminal:
            await call.change(lambda task: progress.ask(task, call.number, None))
        try:
            ended = await self.cancel()
        except PeerError as error:
            if retry := call.retry(maybe_happened=False):
                return retry
            ended, reason = None, f"{reason} {error}."
        log.warning("%s", reason)
        if ended:
            return await self._result(f"{reason} ")
        if self._child.task.id:
            return Done("unknown", call.untrusted(f"{reason} Its task could not be canceled, and may go on."))
        return Done("error", call.untrusted(reason))

    async def cancel(self) -> ChildSnapshot | None:
        """Cancel the child, and say how it ended. Raises PeerError if that may work later."""
        child, peer = self._child, self._peer
        with suppress(Unreadable, ValueError):
            try:
                if child.task.id or await self._find_child():
                    client = await peer.client()
                    with peer.exchange():
                        child.take(await client.cancel_task(a2a.CancelTaskRequest(id=child.task.id)))
            except PeerError as error:
                if not error.is_final:
                    raise
                if child.task.id:
                    with suppress(PeerError):  # It may have ended by itself first.
                        await self._fetch()
                if not child.ended:
                    log.warning("the task at %s could not be canceled: %s", peer.id, error)
            await remove_push(self._call, peer, child.task.id)
            return await self._screen.shown(child.snapshot(None)) if child.task.id and child.ended else None
        return None

    # Starting the child.

    async def _open(self, request: Sequence[a2a.Part]) -> bool:
        """False if a stop or the task's end came before the peer's acknowledgement."""
        try:
            return await self._start_child(request)
        except PeerError as error:
            if not (isinstance(error.answer, InvalidParamsError) and self._call.delegation.context_id):
                raise
            await self._call.change(
                lambda task: task.call(self._call.number).open_delegation.leave_context_to_peer()
            )
            return await self._start_child(request)

    async def _start_child(self, request: Sequence[a2a.Part]) -> bool:
        task = self._call.task
        batch = task.call_id(task.first_call) if len(task.step_calls) > 1 else None
        share = self._call.delegation.share or Share(task.budget.tokens_left(task.usage.total))
        lineage = task.budget.handed_down(self._agent.url, share, batch)
        lineage = await with_tries(self._call, self._peer.id, lineage)
        metadata: JsonObject = {wire.LINEAGE_KEY: wire.dump(wire.LINEAGE, lineage)}
        if self._peer.is_told_the_user:  # Null says that they are anonymous, and that we are not the user.
            metadata[USER_KEY] = task.user and quote_large_numbers(wire.dump(wire.USER, task.user))
        message = a2a.Message(
            message_id=self._call.id,
            context_id=self._call.delegation.context_id,
            parts=request,
            metadata=metadata,
        )
        async with await self._send(message, streaming=self._peer.entry.updates != "off") as events:
            acknowledged, grace = False, _ACKNOWLEDGE_GRACE_SECONDS
            # Even a canceled task waits a little for the child's id, so that it can cancel the child.
            async with self._call.attempt.while_wanted(end_grace=grace, stop_grace=grace):
                with self._peer.exchange(_ACKNOWLEDGE_SECONDS):
                    if (first := await anext(events, None)) is None:
                        raise PeerError("the stream ended before its first event", maybe_delivered=True)
                self._child.apply(first)
                acknowledged = True
            if not acknowledged:
                return False
            async with racing(self._observe_soon):
                with suppress(PeerError):
                    await self._follow(events, _LINGER_SECONDS)
            await self._observe()
            if self._child.ended:  # The connection is used again only if it was read to its end.
                with (
                    anyio.move_on_after(_GATHER_SECONDS),
                    suppress(PeerError),
                    self._peer.exchange(),
                ):
                    await anext(events, None)
        return True

    async def _find_child(self) -> bool:
        if task := await find_child(self._call, self._peer):
            self._child.take(task)
        return bool(self._child.task.id)

    async def _send(self, message: a2a.Message, *, streaming: bool) -> Events:
        client = await self._peer.client(streaming=streaming)
        message.role = a2a.Role.ROLE_USER
        request = a2a.SendMessageRequest(message=message, configuration={"return_immediately": True})
        context = ClientCallContext(service_parameters=trace_headers(self._call.delegation.trace))
        return _closing(client.send_message(request, context=context))

    # Its questions, approvals and sleeps.

    @property
    def _open_requests(self) -> list[Request]:
        """What the child is waiting for, apart from what has been answered."""
        delegation, requests = self._call.delegation, self._child.requests
        if requests and delegation.has_answered(requests[0]):
            return []
        held = {response.request_id for response in delegation.held}
        return [request for request in requests if request.request_id not in held]

    async def _pass_responses_down(self) -> None:
        """`_observe` has already dropped a response to anything that the child no longer asks."""
        call, child, peer = self._call, self._child, self._peer
        if (response := call.record.response) is None:
            return
        if later := self._open_requests[1:]:
            await call.change(lambda task: progress.hold_response(task, call.number, response, later[0]))
            return
        # Our own agents move on before they answer. Others may show the old request a while longer.
        may_still_show = None if child.request else next(iter(child.requests), None)
        try:
            await self._respond(child.reply([*call.delegation.held, response]), response.files or ())
        except PeerError as error:
            if not error.is_final or isinstance(error.answer, TaskNotFoundError):
                raise
            log.warning("%s refused the response, so its request is shown again: %s", peer.id, error)
            may_still_show = None
        await call.change(lambda task: progress.pass_responses(task, call.number, may_still_show))
        await self._observe()

    async def _respond(self, parts: list[a2a.Part], files: Sequence[Attachment]) -> None:
        call = self._call
        message_id = f"{call.id}.{call.delegation.responses}"
        loaded = [await with_bytes(call, StoredFile(call.task.id, file)) for file in files]
        try:
            await self._tell(message_id, [*parts, *map(wire.file_part, loaded)])
        except PeerError as error:
            if not (files and error.is_final):
                raise
            note = (
                f"[The user also sent {', '.join(file.name for file in files)}, which you refused: {error}]"
            )
            await self._tell(message_id, [*parts, a2a.Part(text=note)])

    async def _wake_from_sleep(self) -> None:
        """Wake a sleeping child when the user writes. Their words stay here, for our own model to read."""
        call, child, unread = self._call, self._child, len(self._call.task.inbox)
        if not call.delegation.must_wake_child(child.waiting, unread):
            return
        # The child must not take it for the reply to a request that has just come up.
        parts = [a2a.Part(text=_WAKE_UP), wire.data_part(UNKNOWN_REQUEST)]
        try:
            await self._tell(f"{call.id}.wake.{unread}", parts)
        except PeerError as error:
            if not error.is_final:
                raise
            log.warning("%s could not be woken: %s", self._peer.id, error)

        def note(task: Task) -> None:
            delegation = task.call(call.number).open_delegation
            delegation.wakes, delegation.changed_at = unread, time.time()

        await call.change(note)
        await self._observe()

    async def _tell(self, message_id: str, parts: list[a2a.Part]) -> None:
        task = self._child.task
        message = a2a.Message(message_id=message_id, task_id=task.id, context_id=task.context_id, parts=parts)
        async with await self._send(message, streaming=False) as events:
            with self._peer.exchange():
                answer = await anext(events)
        if answer.HasField("task"):  # A plain message here is no more than a receipt.
            self._child.apply(answer)

    # Keeping up with it.

    @property
    def _is_at_rest(self) -> bool:
        """It has ended, asks, waits or must be stopped, so staying on its stream would only hold a slot."""
        return bool(self._child.ended or self._open_requests or self._child.waiting or self._overspends)

    async def _fetch(self) -> None:
        client = await self._peer.client()
        with self._peer.exchange():
            self._child.take(await client.get_task(a2a.GetTaskRequest(id=self._child.task.id)))

    async def _refresh(self) -> None:
        await self._fetch()
        await self._observe()

    async def _observe_soon(self) -> None:
        """A new child's first events come close together and say little, so one commit takes them all."""
        await anyio.sleep(_GATHER_SECONDS)
        await self._observe()
        await anyio.sleep_forever()

    async def _observe(self) -> None:
        """Store what is new about a child that goes on. Its end is stored together with the result."""
        async with self._observing:
            requests = [] if self._child.why_not_shown else self._open_requests
            snapshot = await self._screen.shown(self._child.snapshot(next(iter(requests), None)), requests)
            self._overspends |= await self._is_past_daily_limit(snapshot)
            with anyio.CancelScope(shield=True):
                await self._store_news(snapshot)

    async def _is_past_daily_limit(self, snapshot: ChildSnapshot) -> bool:
        """Its share was all that was left of the day, which the user's other tasks may have spent since."""
        known = self._call.record.sub_task
        if snapshot.sub_task.usage.least_cost_usd <= (known.usage.least_cost_usd if known else 0):
            return False
        left = await self._call.attempt.dollars_left_today()
        return left is not None and left <= 0

    async def _store_news(self, snapshot: ChildSnapshot) -> None:
        call, child = self._call, self._child
        if (context_id := child.task.context_id) and not call.delegation.context_id:
            await call.change(lambda task: progress.adopt_context(task, call.number, context_id))
        # A delegation that release 0.1 began has no `changed_at` yet.
        if not (child.ended or (call.record.has_seen(snapshot) and call.delegation.changed_at)):
            await call.change(lambda task: progress.follow_child(task, call.number, snapshot))

    async def _arrange_updates(self) -> None:
        call, child, peer = self._call, self._child, self._peer
        if child.ended or peer.entry.updates == "off" or child.why_not_shown:
            return
        can_push = peer.entry.updates == "auto" and self._agent.takes_pushes()
        can_push = can_push and peer.can_push_to(self._agent.url)
        if can_push and call.delegation.push == "untried":
            await register_push(call, peer, child.task.id)
            await self._refresh()  # It may have changed just before the registration.
        if (can_push and call.delegation.push == "registered") or self._is_at_rest:
            return
        if peer.card.capabilities.streaming and self._agent.followers.value:
            client = await peer.client(streaming=True)
            subscription = a2a.SubscribeToTaskRequest(id=child.task.id)
            async with self._agent.followers, _closing(client.subscribe(subscription)) as events:
                try:
                    self._was_following = await self._follow(events, _FOLLOW_SECONDS)
                except PeerError:  # Also if it ended just before the subscription.
                    await self._refresh()

    async def _follow(self, events: AsyncIterator[a2a.StreamResponse], seconds: float) -> bool:
        """Read until the child is at rest, or the time is up. True only in that last case."""
        updates = 0
        async with self._call.attempt.while_wanted(), racing(lambda: anyio.sleep(seconds)):
            while not self._is_at_rest and updates < _MAX_UPDATES:
                with self._peer.exchange(seconds + 1):
                    event = await anext(events, None)
                if event is None:
                    break
                self._child.apply(event)
                if not event.HasField("artifact_update"):
                    updates += 1
                    if self._call.record.sub_task or self._child.status_text:
                        await self._observe()
            return False
        return True

    async def _result(self, preface: str = "") -> Done:
        """How the child ended goes into the same commit as the result."""
        call, child = self._call, self._child
        last = await self._screen.shown(child.snapshot(None)) if child.task.id else None
        outcome: Outcome = "ok" if child.state == "COMPLETED" else "error"
        cause = child.status_text or child.artifact_text
        failure = f"{preface}The task at {self._peer.id} ended {child.state}. {cause}"
        text = call.untrusted(child.answer if outcome == "ok" else failure)
        return Done(outcome, text, lambda task: last and task.call(call.number).note_child(last))


def _closing(events: object) -> Events:
    """The SDK's streams are generators, though it does not declare them so."""
    return aclosing(cast(AsyncGenerator[a2a.StreamResponse], events))
