"""A task's turn as the events of a run."""

import json
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import asdict
from uuid import uuid4

from ag_ui import core

from tiny_harness.chat_service import Pause, Sent
from tiny_harness.task.events import Status
from tiny_harness.task.requests import Request
from tiny_harness.task.speech import MessageEnd, Words
from tiny_harness.task.states import State
from tiny_harness.web.protocols.common import WITHDRAWN, Asked, Exchange, reply_schema
from tiny_harness.web.protocols.files import links

Events = Iterator[core.BaseEvent]


def encoded(event: core.BaseEvent) -> str:
    return event.model_dump_json(by_alias=True)


class Run:
    def __init__(self, exchange: Exchange, run: core.RunAgentInput, sent: Sent) -> None:
        self._chat, self._caller, self._sent = exchange.chat, exchange.caller, sent
        self._thread_id, self._run_id = run.thread_id, run.run_id
        self._open_message: str | None = None
        # A task may span runs. What the client already has of its calls is not sent again.
        self._begun = {
            call.id
            for message in run.messages
            if isinstance(message, core.AssistantMessage)
            for call in message.tool_calls or ()
        }
        self._ended = {each.tool_call_id for each in run.messages if isinstance(each, core.ToolMessage)}
        self._first_open_call = 0

    async def events(self) -> AsyncGenerator[str]:
        version, ids = core.PROTOCOL_VERSION, {"task": self._sent.task.id}
        yield encoded(
            core.RunStartedEvent(
                thread_id=self._thread_id, run_id=self._run_id, protocol_version=version, metadata=ids
            )
        )
        for event in _message(self._sent.notice):
            yield encoded(event)
        async with aclosing(self._chat.follow(self._sent.task)) as parts:
            async for part in parts:
                match part:
                    case Words():
                        events = self._write(part.text)
                    case MessageEnd():
                        events = self._end_message(part)
                    case Status():
                        events = await self._calls(upto=part.at)
                    case Pause():
                        events = [*await self._calls(upto=math.inf), *self._finish(part)]
                for event in events:
                    yield encoded(event)

    def _write(self, text: str) -> Events:
        if self._open_message is None:
            self._open_message = str(uuid4())
            yield core.TextMessageStartEvent(message_id=self._open_message, role="assistant")
        yield core.TextMessageContentEvent(message_id=self._open_message, delta=text)

    def _end_message(self, end: MessageEnd) -> Events:
        if end.is_withdrawn:
            yield from self._write(f"\n\n{WITHDRAWN}")
        yield core.TextMessageEndEvent(message_id=self._open_message or "")
        self._open_message = None

    async def _calls(self, upto: float) -> list[core.BaseEvent]:
        """The store may be ahead of the stream, so only what had happened by that time is sent."""
        events: list[core.BaseEvent] = []
        task_id = self._sent.task.id
        for shown in await self._chat.calls(task_id, self._first_open_call):
            call, call_id = shown.call, f"{task_id}.{shown.call.number}"
            if call.entry.started_at > upto:
                break
            if call_id not in self._begun:
                self._begun.add(call_id)
                events += [
                    core.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=call.tool),
                    core.ToolCallArgsEvent(tool_call_id=call_id, delta=shown.arguments),
                    core.ToolCallEndEvent(tool_call_id=call_id),
                ]
            if call_id not in self._ended and shown.result is not None and (call.entry.ended_at or 0) <= upto:
                self._ended.add(call_id)
                events.append(
                    core.ToolCallResultEvent(
                        message_id=f"{call_id}.result",
                        tool_call_id=call_id,
                        content=shown.result,
                        metadata={"outcome": call.entry.outcome},
                    )
                )
            if call_id in self._ended and call.number == self._first_open_call:
                self._first_open_call += 1
        return events

    def _finish(self, pause: Pause) -> Events:
        status = pause.status
        usage = pause.usage and [
            core.TokenUsage(input_tokens=pause.usage.input_tokens, output_tokens=pause.usage.output_tokens)
        ]
        if status.state.has_failed:
            code = "REFUSED" if status.is_refusal else "TASK_FAILED"
            yield core.RunErrorEvent(message=status.text, code=code, usage=usage)
            return
        if status.request:
            interrupt = self._interrupt(pause, status.request)
            # A request may be put again, and a client would join two messages that have one id.
            yield from _message(status.text, f"{uuid4()} {interrupt.id}")
            outcome = core.RunFinishedInterruptOutcome(interrupts=[interrupt])
        elif status.state is State.CANCELED:
            outcome = core.RunFinishedCancelledOutcome()
        else:
            yield from _message(status.text if status.waiting else links(self._caller, pause))
            outcome = core.RunFinishedSuccessOutcome()
        result = json.loads(status.text) if status.is_data else None
        yield core.RunFinishedEvent(
            thread_id=self._thread_id, run_id=self._run_id, outcome=outcome, result=result, usage=usage
        )

    def _interrupt(self, pause: Pause, request: Request) -> core.Interrupt:
        task = pause.task
        asking = (c for c in task.open_calls if c.request and c.request.request_id == request.request_id)
        call_id = next((f"{task.id}.{call.number}" for call in asking), None)
        return core.Interrupt(
            id=Asked(task.agent, task.id, request.request_id).token,
            reason="tool_call" if request.type == "approval" else "input_required",
            message=request.text,
            tool_call_id=call_id if call_id in self._begun else None,
            response_schema=reply_schema(request),
            metadata=asdict(request),
        )


def _message(text: str, message_id: str | None = None) -> Events:
    if text:
        message_id = message_id or str(uuid4())
        yield core.TextMessageStartEvent(message_id=message_id, role="assistant")
        yield core.TextMessageContentEvent(message_id=message_id, delta=text)
        yield core.TextMessageEndEvent(message_id=message_id)
