"""A call of a Python or MCP tool: get it vetted and approved, mark it as running, and make it."""

import json
from contextlib import AsyncExitStack
from dataclasses import replace

from tiny_harness.agent.tools import binding
from tiny_harness.agent.tools.tool import BadResult, OutcomeUnknown, Tool, ToolError, ToolUnavailable, ToolUse
from tiny_harness.calls import deferred, doubt, earlier, files
from tiny_harness.calls.approval import Proposal, require_approval
from tiny_harness.calls.check import has_stopped
from tiny_harness.calls.context import CallContext, Done, Next, Retry, Wait
from tiny_harness.calls.repeats import Doubts, Fingerprint
from tiny_harness.task.outside import Check
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject


async def use_tool(call: CallContext, tool: Tool, given: JsonObject) -> Next:
    agent, record = call.agent, call.record
    has_expired = record.callback and record.callback.has_expired
    if record.in_doubt and (not tool.idempotent or has_expired or (record.check and record.check.is_due)):
        return await doubt.resolve(call, tool)
    if has_expired:  # Its answer could only be refused.
        return Done("error", "The call expired before its request could be sent.")
    own, bound = binding.with_user(tool, given, call.task.user)
    result = Wait(0)  # Stays if a stop, the deadline or the task's end comes first.
    async with (
        call.attempt.while_wanted(stop_grace=agent.settings.server.stop_timeout),
        AsyncExitStack() as stack,
    ):
        # A call that waits for its turn has not begun: its time does not run, and a crash leaves no doubt.
        if tool.blocking:
            await stack.enter_async_context(agent.toolbox.thread_slots.one_for(call.task.user_id))
        await stack.enter_async_context(agent.tool_slots.one_for(call.task.user_id))
        if not agent.stopping.is_set():
            result = await _make(call, tool, own, bound)
    return result


async def _make(call: CallContext, tool: Tool, own: JsonObject, bound: JsonObject) -> Next:
    named = await files.of_tool(call, tool, own | bound)

    def as_written(arguments: JsonObject) -> Fingerprint:
        return Fingerprint.of(tool.qualified_name, arguments | bound, tool.parameters, named)

    fingerprint, key = as_written(own), call.record.key
    # A skill is the operator's own instructions, which they may have mended before a retry.
    doubts = Doubts() if tool.trusted else await earlier.result_or_doubts(call, fingerprint, as_written)
    if isinstance(doubts, Done):
        return doubts
    if tool.idempotent:
        key, doubts = _key_of_idempotent(call, tool, key, doubts)
    url = deferred.url_of(call, callback := deferred.callback_for(call, tool))
    use = call.use(tool.name, binding.with_call(tool, own | bound, key, url), key, url)
    use = replace(use, files=files.opened(named))
    await call.agent.toolbox.vet(use)
    proposal = Proposal(use, fingerprint, own, bound, binding.shown_schema(tool) if tool.rules else {}, named)
    if held := await require_approval(call, proposal, tool.rules, doubts):
        return held

    def start(task: Task) -> None:
        record = task.call(call.number)
        record.start(fingerprint.plain, key, repeatable=tool.idempotent)
        record.tool = record.entry.name = tool.name
        record.bound, record.maker = bound, call.agent.store.owners.own_id
        record.callback, record.check = callback, Check() if tool.check else None

    return await _run(call, tool, use) if await call.start(start, key) else Wait(0)


def _key_of_idempotent(call: CallContext, tool: Tool, key: str, doubts: Doubts) -> tuple[str, Doubts]:
    """The key to make the call with, and the doubts that still need a person's approval."""
    has_started = bool(call.record.fingerprint)
    # With the key of the call that it repeats, it cannot have its effect a second time.
    if not has_started and tool.deferred_seconds is None:  # A new callback URL needs a new key.
        key = min((doubts.keys | doubts.finished) - call.keys_of_others(call.task), default=key)
    # The user did not ask for an operator's retry, so there a doubted call with a new key needs approval.
    if call.task.first_tried_at is not None and not has_started and key == call.id:
        return key, doubts
    return key, Doubts(is_forgotten=doubts.is_forgotten)


async def _run(call: CallContext, tool: Tool, use: ToolUse) -> Next:
    def note_effect(task: Task) -> None:
        task.call(call.number).had_effect = True

    with call.agent.tracing.tool_call(
        call.task.trace,
        name=tool.name,
        qualified_name=tool.qualified_name,
        call_id=call.record.tool_call.id,
        context_id=call.task.context_id,
    ) as span:
        retry, record = None, call.record
        if record.request:
            by = record.responder.id if record.responder else ""
            span.approved(record.request.request_id, by, edited=record.edited is not None)
        try:
            result = await call.agent.toolbox.run(tool, use)
            done = await files.success(result.text if tool.trusted else call.untrusted(result.text), result)
        except BadResult as error:
            done = Done("error", str(error), also=None if tool.idempotent else note_effect)
        except ToolError as error:
            unknown = isinstance(error, OutcomeUnknown)
            done = Done("unknown" if unknown else "error", call.untrusted(str(error)))
            if isinstance(error, ToolUnavailable) or (unknown and tool.idempotent):
                retry = call.retry(maybe_happened=unknown)
        span.outcome(done.outcome)
        span.content(lambda: json.dumps(use.arguments), lambda: done.text)
    if retry:
        return retry
    if done.outcome == "ok":
        return deferred.wait_for_answer(call, record.callback, done.text) if record.callback else done
    if done.outcome == "error" and not call.record.interrupted:
        return done
    return await _after_doubtful_try(call, tool, use, done.text)


async def _after_doubtful_try(call: CallContext, tool: Tool, use: ToolUse, cause: str) -> Next:
    """This try or an earlier one may have taken effect. If the tool has a check, that is made next."""
    if tool.check and await has_stopped(tool, use):
        pause = (
            call.agent.retry_delay(call.record.failures + 1)
            or call.agent.settings.retries.default.initial_interval
        )
        return Retry(pause, maybe_happened=True, then_check=True)
    return doubt.give_up(call, cause)
