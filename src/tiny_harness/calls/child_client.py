"""One visit to a delegation: start the child or look at it again, and bring our task up to date.

A visit keeps nothing in memory, so it can be repeated after any crash. It stays with the child for a moment,
as most answer quickly. Then it leaves, and a push or a timer brings the next visit.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import cast

import anyio
from a2a import types as a2a
from a2a.client import ClientCallContext
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError

from tiny_harness import wire
from tiny_harness.calls.child_push import register_push, remove_push
from tiny_harness.calls.context import CallContext, Done, Wait
from tiny_harness.concurrency import racing
from tiny_harness.peers.child import ChildTask
from tiny_harness.peers.peer import Peer, PeerError, Unreadable, exchange
from tiny_harness.task import progress
from tiny_harness.task.delegation import ChildSnapshot, DelegationRecord, SubTask
from tiny_harness.task.requests import Request
from tiny_harness.task.transcript import Outcome
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.spans import trace_headers

log = get_logger(__name__)

Events = aclosing[AsyncGenerator[a2a.StreamResponse]]

_ACKNOWLEDGE_SECONDS = 1800
"""A peer that answers with a plain message acknowledges nothing until it is done."""
_ACKNOWLEDGE_GRACE_SECONDS = 3
_LINGER_SECONDS = 1
_FOLLOW_SECONDS = 60
_SLOWEST_CHECK_SECONDS = 300
_MAX_ENTRIES = 50


class ChildClient:
    def __init__(self, call: CallContext, peer: Peer) -> None:
        self._agent, self._peer, self._call = call.agent, peer, call
        sub_task = call.record.sub_task
        self._child = ChildTask(a2a.Task(id=sub_task.task_id if sub_task else ""))

    async def make(self, text: str) -> Done | Wait:
        """Raises PeerError only if no child is known."""
        call, child, peer = self._call, self._child, self._peer
        try:
            if child.task.id or (call.record.interrupted and await self._find_child()):
                await self._refresh()
            elif not await self._open(text):
                return Wait(0)
            if not (child.ended or call.task.state.terminal):
                await self._pass_response_down()
                await self._arrange_updates()
            if not child.ended:
                return Wait(self._pause())
            await remove_push(call, peer, child.task.id)
            if child.state == "COMPLETED":
                return self._done("ok", child.answer)
            return self._done("error", f"The task at {peer.id} ended {child.state}. {child.status_text}")
        except (Unreadable, ValueError) as error:
            text = f"{peer.id} may have done the work, but its answer is unreadable: {error}"
            return Done("unknown", call.untrusted(text))
        except PeerError as error:
            if not child.task.id:
                raise
            if isinstance(error.answer, TaskNotFoundError):
                return Done("unknown", f"{peer.id} no longer knows the task. It may have done the work.")
            log.warning("%s did not answer about its task, and will be asked again: %s", peer.id, error)
            return Wait(max(peer.entry.follow_interval, error.retry_after or 0))

    async def withdraw(self) -> ChildSnapshot | None:
        """Cancel the child, and say how it ended. Raises PeerError if that may work later."""
        child = self._child
        with suppress(Unreadable, ValueError):
            try:
                if child.task.id or await self._find_child():
                    client = await self._peer.client()
                    with exchange():
                        child.task = await client.cancel_task(a2a.CancelTaskRequest(id=child.task.id))
            except PeerError as error:
                if error.transient:
                    raise
                if child.task.id:
                    with suppress(PeerError):  # It ended by itself first.
                        await self._refresh()
            await remove_push(self._call, self._peer, child.task.id)
            return self._snapshot() if child.task.id and child.ended else None
        return None

    @property
    def _record(self) -> DelegationRecord:
        return self._call.record.under_way

    def _done(self, outcome: Outcome, text: str) -> Done:
        """How the child ended goes into the same commit as the result."""
        last = self._snapshot() if self._child.task.id else None
        return Done(
            outcome,
            self._call.untrusted(text),
            lambda task: last and task.call(self._call.number).note_child(last),
        )

    async def _open(self, text: str) -> bool:
        """False if a stop or the task's end came before the peer's acknowledgement."""
        try:
            return await self._start_child(text)
        except PeerError as error:
            if not (isinstance(error.answer, InvalidParamsError) and self._record.context_id):
                raise
            await self._call.change(
                lambda task: task.call(self._call.number).under_way.leave_context_to_peer()
            )
            return await self._start_child(text)

    async def _start_child(self, text: str) -> bool:
        task = self._call.task
        batch = f"{task.id}.{task.first_call}" if len(task.step_calls) > 1 else None
        lineage = task.budget.handed_down(self._agent.url, task.usage.total, batch)
        message = a2a.Message(
            message_id=self._call.id,
            context_id=self._record.context_id,
            parts=[a2a.Part(text=text)],
            metadata={wire.LINEAGE_KEY: wire.dump(wire.LINEAGE, lineage)},
        )
        async with await self._send(message, streaming=self._peer.entry.updates != "off") as events:
            acknowledged, grace = False, _ACKNOWLEDGE_GRACE_SECONDS
            # Even a canceled task waits a little for the child's id, so that it can cancel the child.
            async with self._call.attempt.while_wanted(end_grace=grace, stop_grace=grace):
                with exchange(_ACKNOWLEDGE_SECONDS):
                    if (first := await anext(events, None)) is None:
                        raise PeerError("the stream ended before its first event", maybe_delivered=True)
                self._child.apply(first)
                acknowledged = True
            if not acknowledged:
                return False
            await self._observe()
            with suppress(PeerError):
                await self._follow(events, _LINGER_SECONDS)
        return True

    async def _find_child(self) -> bool:
        """After a send that was never acknowledged. Raises PeerError if the peer cannot tell."""
        client = await self._peer.client()
        query = a2a.ListTasksRequest(context_id=self._record.context_id, history_length=100)
        try:
            with exchange():
                listed = await client.list_tasks(query)
        except NotImplementedError:
            raise PeerError("an A2A 0.3 peer cannot say if it got the request", transient=False) from None
        for task in listed.tasks:
            if any(message.message_id == self._call.id for message in task.history):
                self._child.task = task
        return bool(self._child.task.id)

    async def _refresh(self) -> None:
        client = await self._peer.client()
        with exchange():
            self._child.task = await client.get_task(a2a.GetTaskRequest(id=self._child.task.id))
        await self._observe()

    async def _pass_response_down(self) -> None:
        call, child, response = self._call, self._child, self._call.record.response
        if response is None:
            return
        data = child.request and wire.data_part(wire.dump(wire.RESPONSE, response))
        message = a2a.Message(
            message_id=f"{call.id}.{self._record.responses}",
            task_id=child.task.id,
            context_id=child.task.context_id,
            parts=[data or a2a.Part(text=response.text)],
        )
        # Our own agents move on before they answer. Others may show the old question a while longer.
        may_linger = data is None
        try:
            async with await self._send(message, streaming=False) as events:
                with exchange():
                    answer = await anext(events)
            if answer.HasField("task"):  # A plain message here is no more than a receipt.
                child.apply(answer)
        except PeerError as error:
            if error.transient or isinstance(error.answer, TaskNotFoundError):
                raise
            log.warning("%s refused the response, so its request is shown again: %s", self._peer.id, error)
            may_linger = False
        await call.change(
            lambda task: progress.pass_response(task, call.number, response, may_linger=may_linger)
        )
        await self._observe()

    async def _arrange_updates(self) -> None:
        call, child, peer = self._call, self._child, self._peer
        if child.ended or peer.entry.updates == "off":
            return
        offered = peer.card.capabilities
        can_push = peer.entry.updates == "auto" and self._agent.takes_pushes() and offered.push_notifications
        if can_push and self._record.push == "untried":
            await register_push(call, peer, child.task.id)
            await self._refresh()  # It may have changed just before the registration.
        pushed = can_push and self._record.push == "registered"
        if not (pushed or child.ended or self._request) and offered.streaming and self._agent.followers.value:
            client, subscription = (
                await peer.client(streaming=True),
                a2a.SubscribeToTaskRequest(id=child.task.id),
            )
            async with self._agent.followers, _closing(client.subscribe(subscription)) as events:
                try:
                    await self._follow(events, _FOLLOW_SECONDS)
                except PeerError:  # Also if it ended just before the subscription.
                    await self._refresh()

    async def _follow(self, events: AsyncIterator[a2a.StreamResponse], seconds: float) -> None:
        """Read until the child ends or asks, or the time is up."""
        async with self._call.attempt.while_wanted(), racing(lambda: anyio.sleep(seconds)):
            while not (self._child.ended or self._request):
                with exchange(seconds + 1):
                    event = await anext(events, None)
                if event is None:
                    return
                self._child.apply(event)
                if not event.HasField("artifact_update"):
                    with anyio.CancelScope(shield=True):
                        await self._observe()

    async def _send(self, message: a2a.Message, *, streaming: bool) -> Events:
        client = await self._peer.client(streaming=streaming)
        message.role = a2a.Role.ROLE_USER
        request = a2a.SendMessageRequest(message=message, configuration={"return_immediately": True})
        context = ClientCallContext(service_parameters=trace_headers(self._record.trace))
        return _closing(client.send_message(request, context=context))

    @property
    def _request(self) -> Request | None:
        """What the child is waiting for, unless we have just answered that."""
        if not self._child.waiting:
            return None
        request = self._child.request or self._child.as_question(self._peer.id)
        if request.asked_by == self._call.task.agent:  # Ids repeat between services.
            request = replace(request, asked_by=self._peer.id)
        return None if self._record.has_answered(request) else request

    async def _observe(self) -> None:
        """Store what is new about a child that goes on. Its end is stored together with the result."""
        call, child = self._call, self._child
        if (context_id := child.task.context_id) and not self._record.context_id:
            await call.change(lambda task: progress.adopt_context(task, call.number, context_id))
        if not child.ended and not call.record.has_seen(snapshot := self._snapshot()):
            await call.change(lambda task: progress.follow_child(task, call.number, snapshot))

    def _snapshot(self) -> ChildSnapshot:
        child = self._child
        return ChildSnapshot(
            SubTask(peer=self._peer.id, task_id=child.task.id, state=child.state, usage=child.usage),
            timeline=child.timeline[-_MAX_ENTRIES:],
            request=self._request,
            progress=child.status_text if child.state == "WORKING" else "",
        )

    def _pause(self) -> float:
        age, interval = self._call.age, self._peer.entry.follow_interval
        if self._record.push == "registered" or self._request:  # Something else should wake us first.
            return max(interval, min(age / 10, _SLOWEST_CHECK_SECONDS))
        return min(interval, max(0.2, age / 2))


def _closing(events: object) -> Events:
    """The SDK's streams are generators, though it does not declare them so."""
    return aclosing(cast(AsyncGenerator[a2a.StreamResponse], events))
