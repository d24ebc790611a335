"""Under a retry, a call that an earlier try has finished gets that result and is not made again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tiny_harness.agent.tools.arguments import read_arguments
from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.calls.context import CallContext, Done
from tiny_harness.calls.files import with_bytes
from tiny_harness.calls.repeats import Doubts, Fingerprint
from tiny_harness.store.files import StoredFile, UnknownFile
from tiny_harness.store.tries import CallsSince
from tiny_harness.task.budget import MAX_TRIES
from tiny_harness.task.calls import Call
from tiny_harness.task.files import Attachment
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject, ToolCall, ToolResult, calls_made

_UNLISTED = "unlisted"
"""No task has this id, so the peer takes its earlier tries for deleted, and asks before every call."""


async def result_or_doubts(
    call: CallContext, fingerprint: Fingerprint, as_written: Callable[[JsonObject], Fingerprint]
) -> Done | Doubts:
    """Each finished call stands in for one repeat. After that, the same call is in doubt."""
    task, doubts = call.task, await call.doubts(fingerprint)
    if not task.earlier_tries:
        return doubts
    since, keys = await _calls_since(call), set[str]()
    taken = {c.reused for key, made in since.by_task.items() if key not in task.earlier_tries for c in made}
    for task_id, made in since.by_task.items():
        finished = [each for each in made if task_id != task.id and _may_be(each, fingerprint)]
        written = await _written(call, task_id) if finished else []
        for each in finished if written else ():  # Its task may have just been deleted.
            tool_call, result = written[each.number]
            if each.fingerprint != fingerprint.plain and not _is_same(
                call, tool_call, fingerprint, as_written
            ):
                continue
            if result and task_id in task.earlier_tries and f"{task_id}.{each.number}" not in taken:
                return await _reuse(call, task_id, each, result)
            keys.add(each.key)
    return replace(doubts, finished=frozenset(keys), is_forgotten=not since.is_whole)


async def children_at(call: CallContext, peer_id: str) -> tuple[str, ...] | None:
    """The earlier tries' tasks at that peer. What they finished must not be repeated either."""
    if not call.task.earlier_tries:
        return None
    since = await _calls_since(call)
    ids = [
        each.sub_task.task_id
        for task_id in call.task.earlier_tries
        for each in since.by_task.get(task_id, ())
        if each.sub_task and each.sub_task.peer == peer_id and _may_be_ours(each.sub_task.task_id)
    ]
    return (*ids,) if len(ids) <= MAX_TRIES else (*ids[: MAX_TRIES - 1], _UNLISTED)


def _may_be_ours(task_id: str) -> bool:
    return len(task_id) == 36 and task_id.isascii() and task_id.isprintable()


def _may_be(earlier: Call, fingerprint: Fingerprint) -> bool:
    """Whether it succeeded, and may be the same call. Release 0.1 kept no fingerprint of such a call."""
    has_succeeded = "ok" in (earlier.entry.outcome, earlier.entry.settled) and not earlier.reused
    return has_succeeded and (
        earlier.fingerprint in ("", fingerprint.plain, fingerprint.exact) or earlier.edited is not None
    )


def _is_same(
    call: CallContext,
    made: ToolCall,
    fingerprint: Fingerprint,
    as_written: Callable[[JsonObject], Fingerprint],
) -> bool:
    """As the model wrote it. An approver may have changed it since."""
    if made.name == call.record.tool_call.name:
        with suppress(ToolError):
            return as_written(read_arguments(made.arguments)).plain == fingerprint.plain
    return False


async def _calls_since(call: CallContext) -> CallsSince:
    return await call.attempt.insist(lambda: call.agent.store.tries.calls_since(call.task))


async def _written(call: CallContext, task_id: str) -> list[tuple[ToolCall, ToolResult | None]]:
    return calls_made(await call.attempt.insist(lambda: call.agent.store.conversations.entries(task_id, 0)))


async def _reuse(call: CallContext, task_id: str, earlier: Call, result: ToolResult) -> Done:
    def note(task: Task) -> None:
        record = task.call(call.number)
        record.reused, record.tool = f"{task_id}.{earlier.number}", earlier.tool
        record.entry.kind, record.entry.name = earlier.entry.kind, earlier.entry.name

    files: list[Attachment] = []
    for file in result.files:
        with suppress(UnknownFile):
            files.append(await with_bytes(call, StoredFile(task_id, file)))
    text = result.text
    if earlier.entry.settled:
        text = earlier.late_result or "The call took effect."
    return Done("ok", text, note, tuple(files))
