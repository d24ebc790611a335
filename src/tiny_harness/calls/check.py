"""`[tools.verify]`: asking a call's destination whether it took effect, once it surely has stopped here."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from tiny_harness.agent.tools.tool import OutcomeUnknown, Tool, ToolUse
from tiny_harness.calls.context import CallContext, Done, Wait
from tiny_harness.calls.files import success
from tiny_harness.concurrency import racing
from tiny_harness.task.outside import Check
from tiny_harness.task.task import Task
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

DYING_SECONDS = 10
"""How long the MCP servers and threads of a process may outlive its lock on the store."""
STOPPING_SECONDS = 300
"""How long a call that has timed out is given to stop."""
_FROZEN_SECONDS = 3600
_LOOK_SECONDS = 5


@dataclass(frozen=True)
class Finding:
    happened: bool | None
    """None if nobody can tell."""
    result: Done = field(default_factory=lambda: Done("ok"))


async def find_out(
    call: CallContext, tool: Tool, check: Callable[[ToolUse], object], use: ToolUse
) -> Finding | Wait:
    agent, finding = call.agent, Wait(0)
    if held := await _wait_for_maker(call):
        return held
    async with racing(agent.stopping.wait):
        if not await has_stopped(tool, use):
            return Finding(None)
        with suppress(OutcomeUnknown):
            async with agent.toolbox.thread_slots.one_for(call.task.user_id):
                result = await agent.toolbox.check(check, use)
            return (
                Finding(False)
                if result is None
                else Finding(True, await success(call.untrusted(result.text), result))
            )
        failures = (call.record.check or Check()).failures + 1
        seconds = agent.retry_delay(failures)
        finding = Finding(None) if seconds is None else Wait(seconds)
        await _note(call, failures=failures)
    return finding


async def has_stopped(tool: Tool, use: ToolUse) -> bool:
    with anyio.move_on_after(STOPPING_SECONDS):
        if tool.stopped:
            await tool.stopped(use)
        return True
    log.warning("a call of %s is still running, so it cannot be checked", tool.qualified_name)
    return False


async def _wait_for_maker(call: CallContext) -> Finding | Wait | None:
    """None once the process that began the call can no longer finish it, so that a check can be trusted.

    A dead process's MCP servers may live on for a moment. A frozen one clears `maker` when it wakes up.
    """
    maker, owners, now = call.record.maker, call.agent.store.owners, time.time()
    if maker in (None, owners.own_id):
        return None
    check = call.record.check or Check()
    is_alive = await call.attempt.insist(lambda: owners.is_alive(maker))
    first_look_at = check.first_look_at or now
    gone_at = None if is_alive else check.maker_gone_at or now
    if gone_at and now >= gone_at + DYING_SECONDS:
        return None
    if is_alive and now >= first_look_at + _FROZEN_SECONDS:
        log.warning(
            "the process that was making a call of %s is frozen, so it cannot be checked", call.record.tool
        )
        return Finding(None)
    await _note(call, first_look_at=first_look_at, maker_gone_at=gone_at)
    return Wait(gone_at + DYING_SECONDS - now if gone_at else _LOOK_SECONDS)


async def _note(call: CallContext, **fields: float | None) -> None:
    def note(task: Task) -> None:
        record = task.call(call.number)
        record.check = (record.check or Check()).model_copy(update=fields)

    await call.change(note)
