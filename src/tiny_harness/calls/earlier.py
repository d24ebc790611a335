"""Under a retry, a call that has been made for the same request is not made again unasked."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tiny_harness.agent.tools.arguments import read_arguments
from tiny_harness.agent.tools.results import REUSED
from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.calls.context import CallContext, Done
from tiny_harness.calls.files import with_bytes
from tiny_harness.calls.repeats import Doubts, Fingerprint
from tiny_harness.store.files import StoredFile, UnknownFile
from tiny_harness.task.budget import MAX_TRIES, Lineage
from tiny_harness.task.calls import Call
from tiny_harness.task.files import Attachment
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject, ToolCall, ToolResult, calls_made

_UNLISTED = "unlisted"
"""No task has this id, so the peer takes its earlier tries for deleted, and asks before every call."""


async def result_or_doubts(
    call: CallContext, fingerprint: Fingerprint, as_written: Callable[[JsonObject], Fingerprint]
) -> Done | Doubts:
    """Each finished call of an earlier try stands in for one repeat. Any other same call is a doubt."""
    task, doubts, tries = call.task, await call.doubts(fingerprint), call.agent.store.tries
    if (since := task.first_tried_at) is None:
        return doubts
    earlier = await call.attempt.insist(lambda: tries.earlier(task))
    others = await call.attempt.insist(lambda: tries.others(task, since, fingerprint.plain))
    matcher, taken = _Matcher(call, fingerprint, as_written), {made.reused for _, made in others}
    same: list[Call] = []
    for task_id, made in [
        *((task_id, made) for task_id, calls in earlier.items() for made in calls),
        *((task_id, made) for task_id, made in others if (made.entry.ended_at or since) >= since),
    ]:
        if task_id != task.id and await matcher.is_same(task_id, made):
            is_free = task_id in earlier and _has_succeeded(made) and f"{task_id}.{made.number}" not in taken
            if is_free and (result := (await matcher.in_transcript(task_id, made))[1]):
                return await _reuse(call, task_id, made, result)
            same.append(made)
    more = Doubts.among(same)
    return Doubts(
        keys=doubts.keys | more.keys,
        under_way=doubts.under_way or more.under_way,
        finished=frozenset(made.key for made in same if _has_succeeded(made)),
        is_forgotten=not earlier.keys() >= set(task.earlier_tries),
    )


async def with_tries(call: CallContext, peer_id: str, lineage: Lineage) -> Lineage:
    """Tell a peer that it works under a retry, and which of its tasks did the earlier tries' work."""
    if (since := call.task.first_tried_at) is None:
        return lineage
    earlier = await call.attempt.insist(lambda: call.agent.store.tries.earlier(call.task))
    children = (made.sub_task for calls in earlier.values() for made in calls if made.sub_task)
    ids = [child.task_id for child in children if child.peer == peer_id and _may_be_ours(child.task_id)]
    listed = (*ids,) if len(ids) <= MAX_TRIES else (*ids[: MAX_TRIES - 1], _UNLISTED)
    return replace(lineage, earlier_tries=listed, seconds_since_first_try=max(0, time.time() - since))


class _Matcher:
    def __init__(
        self, call: CallContext, fingerprint: Fingerprint, as_written: Callable[[JsonObject], Fingerprint]
    ) -> None:
        self._call, self._fingerprint, self._as_written = call, fingerprint, as_written
        self._transcripts: dict[str, list[tuple[ToolCall, ToolResult | None]]] = {}

    async def is_same(self, task_id: str, made: Call) -> bool:
        """Also as the model wrote it. An approver may have changed the call, or an operator the tool."""
        if made.reused:
            return False
        if made.fingerprint == self._fingerprint.plain:
            return True
        name = self._call.record.tool_call.name
        # Release 0.1 kept neither the fingerprint of a finished call nor the name that the model used.
        if made.tool_call.name != name and made.fingerprint:
            return False
        written, _ = await self.in_transcript(task_id, made)
        if written is None or written.name != name:
            return False
        try:
            return self._as_written(read_arguments(written.arguments)).plain == self._fingerprint.plain
        except ToolError:
            return False

    async def in_transcript(self, task_id: str, made: Call) -> tuple[ToolCall | None, ToolResult | None]:
        """Neither is there if its task has just been deleted."""
        if task_id not in self._transcripts:
            conversations = self._call.agent.store.conversations
            entries = await self._call.attempt.insist(lambda: conversations.entries(task_id, 0))
            self._transcripts[task_id] = calls_made(entries)
        transcript = self._transcripts[task_id]
        return transcript[made.number] if made.number < len(transcript) else (None, None)


def _has_succeeded(made: Call) -> bool:
    """A peer that met trouble is asked again, since that may be what the operator has mended."""
    return "ok" in (made.entry.outcome, made.entry.settled) and not (
        made.sub_task and made.sub_task.has_told_trouble
    )


def _may_be_ours(task_id: str) -> bool:
    return len(task_id) == 36 and task_id.isascii() and task_id.isprintable()


async def _reuse(call: CallContext, task_id: str, earlier: Call, result: ToolResult) -> Done:
    def note(task: Task) -> None:
        record = task.call(call.number)
        record.reused, record.tool = f"{task_id}.{earlier.number}", earlier.tool
        record.entry.kind, record.entry.name = earlier.entry.kind, earlier.entry.name

    files: list[Attachment] = []
    for file in result.files:
        with suppress(UnknownFile):
            files.append(await with_bytes(call, StoredFile(task_id, file)))
    text = (earlier.late_result or "The call took effect.") if earlier.entry.settled else result.text
    return Done("ok", text + REUSED, note, tuple(files))
