"""What a parent reads from its child, and how it replies. None of what it reads is trusted."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import get_args

from a2a import types as a2a
from google.protobuf.json_format import ParseDict, ParseError
from pydantic import TypeAdapter

from tiny_harness import wire
from tiny_harness.peers import adk
from tiny_harness.peers.errors import Unreadable
from tiny_harness.peers.remote import RemoteTask, spoken
from tiny_harness.task.delegation import ChildSnapshot, SubTask
from tiny_harness.task.details import TASK_KEY, TIMELINE, TIMELINE_KEY
from tiny_harness.task.numbers import is_exact
from tiny_harness.task.requests import MAX_NESTING, Request, Response, nests_too_deep
from tiny_harness.task.timeline import trimmed
from tiny_harness.task.transcript import JsonObject, Trouble, Usage, bounded

MAX_TEXT = 8000
MAX_OPTIONS = 50
MAX_LABEL = 200
MAX_ID = 1000
MAX_APPROVAL_BYTES = 256 * 1024

_CUT = " [The rest is cut: it is too long to show.]"
_USAGE = TypeAdapter(Usage)
_TROUBLES: tuple[Trouble, ...] = get_args(Trouble)


class ChildTask(RemoteTask):
    """The task that a delegation made at the peer `peer`, for the agent `parent`."""

    def __init__(self, task_id: str, *, peer: str, parent: str) -> None:
        super().__init__(a2a.Task(id=task_id))
        self._peer, self._parent = peer, parent

    def apply(self, event: a2a.StreamResponse) -> None:
        super().apply(event)
        for cached in ("requests", "why_not_shown"):  # They are slow to read from a large status.
            vars(self).pop(cached, None)

    def take(self, task: a2a.Task) -> None:
        self.apply(a2a.StreamResponse(task=task))

    @property
    def status_text(self) -> str:
        return _cut(wire.text_of(spoken(self._status_parts)))

    @property
    def answer(self) -> str:
        """The artifacts and the final message, with what they repeat of each other said once."""
        if typed := self.typed_answer:
            return typed
        artifacts, final = self.artifact_text.strip(), wire.text_of(spoken(self._status_parts)).strip()
        if final in artifacts or artifacts in final:
            return max(artifacts, final, key=len) or self.last_words
        return f"{artifacts}\n\n{final}"

    @cached_property
    def requests(self) -> list[Request]:
        """What it waits for. A question may be cut, but an approval never is."""
        if not self.needs_reply:
            return []
        if request := self.request:
            # Ids repeat between services, so the asker may have the parent's.
            request = replace(request, asked_by=self._peer) if request.asked_by == self._parent else request
            return [request if request.type == "approval" else _cut_question(request)]
        if asked := adk.confirmations(self._status_parts):
            batch = self._id_of(repr([(each.id, each.text) for each in asked]))
            return [
                Request("approval", self._peer, each.text, f"{batch}-{n}", (), each.tool, each.arguments)
                for n, each in enumerate(asked)
            ]
        status = self.task.status
        # A call that the peer leaves to its client is shown as it is, so that a client can answer with data.
        text = _cut(wire.text_of(spoken(self._status_parts, tool_traffic=True)))
        request_id = self._id_of(f"{status.message.message_id or status.timestamp.ToNanoseconds()} {text}")
        text = text or _cut(self.artifact_text) or "More input is needed."
        return [Request("question", self._peer, text, request_id)]

    @cached_property
    def why_not_shown(self) -> str | None:
        """What keeps a person from seeing all that they would approve."""
        if not (approvals := [request for request in self.requests if request.type == "approval"]):
            return None
        if sum(len(wire.REQUEST.dump_json(request)) for request in approvals) > MAX_APPROVAL_BYTES:
            return f"is over the limit of {MAX_APPROVAL_BYTES:,} bytes"
        payloads = [each.payload for each in adk.confirmations(self._status_parts)]
        if not is_exact([*(request.arguments for request in approvals), *payloads]):
            return "has a number that is too large to arrive exactly"
        if any(nests_too_deep(request.arguments) for request in approvals):
            return f"nests over {MAX_NESTING} levels deep"
        return None

    def reply(self, responses: Sequence[Response]) -> list[a2a.Part]:
        """The message that gives these responses, one for each of `requests`. Their files are not in it."""
        if request := self.request:
            response = replace(responses[-1], request_id=request.request_id, files=None)
            return [wire.data_part(wire.dump(wire.RESPONSE, response))]
        if asked := adk.confirmations(self._status_parts):
            approved = {response.request_id for response in responses if response.approved}
            pairs = zip(asked, self.requests, strict=True)
            return [each.answer(approved=request.request_id in approved) for each, request in pairs]
        with suppress(ParseError):
            parts = [ParseDict(part, a2a.Part()) for part in responses[-1].original_parts or ()]
            parts = [part for part in parts if not (responses[-1].files and wire.is_file(part))]
            if parts and all(part.WhichOneof("content") in ("text", "data") for part in parts):
                return parts
        return [a2a.Part(text=responses[-1].text)] if responses[-1].text else []

    def snapshot(self, request: Request | None) -> ChildSnapshot:
        """All of the child that the parent stores. Each piece has a bound."""
        if max(len(self.task.id), len(self.task.context_id)) > MAX_ID:
            raise Unreadable(f"the task has an id of over {MAX_ID:,} characters")
        metadata, usage = wire.to_json(self.task.metadata), Usage()
        match metadata.get(TASK_KEY):
            case {"usage": reported} if used := wire.parse(_USAGE, reported):
                usage = bounded(used)
            case _:
                pass
        told, failed = _told_troubles(metadata), ["failed"] if self.state in ("FAILED", "REJECTED") else []
        return ChildSnapshot(
            SubTask(
                peer=self._peer,
                task_id=self.task.id,
                state=self.state,
                usage=usage,
                troubles=tuple(each for each in _TROUBLES if each in (*told, *failed)),
                has_told_trouble=bool(told),
            ),
            timeline=wire.parse(TIMELINE, trimmed(metadata.get(TIMELINE_KEY))) or [],
            request=request,
            progress=self.status_text if self.state == "WORKING" and not self.waiting else "",
            waiting=self.waiting,
        )

    @property
    def _status_parts(self) -> Sequence[a2a.Part]:
        return self.task.status.message.parts

    def _id_of(self, subject: str) -> str:
        return hashlib.sha256(f"{self.task.id} {subject}".encode()).hexdigest()[:32]


def _told_troubles(metadata: JsonObject) -> list[Trouble]:
    match metadata.get(TASK_KEY):
        case {"outcomes": list(told)}:
            return [each for each in _TROUBLES if each in told]
        case _:
            return []


def _cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - len(_CUT)] + _CUT


def _cut_question(asked: Request) -> Request:
    options = tuple(option[:MAX_LABEL] for option in asked.options[:MAX_OPTIONS])
    return Request(
        "question", asked.asked_by[:MAX_LABEL], _cut(asked.text), asked.request_id[:MAX_ID], options
    )
