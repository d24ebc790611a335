"""What becomes of a tool call that may have taken effect, by what its check finds."""

from contextlib import suppress
from dataclasses import replace

from tiny_harness.agent.tools import binding
from tiny_harness.agent.tools.arguments import read_arguments
from tiny_harness.agent.tools.tool import Tool, ToolError, ToolUse
from tiny_harness.calls import deferred, files
from tiny_harness.calls.check import Finding, find_out, has_stopped
from tiny_harness.calls.context import CallContext, Done, Next, Wait
from tiny_harness.task.task import Task


async def resolve(call: CallContext, tool: Tool) -> Next:
    """Check whether the call took effect. If it did, that is its result. If not, it may be made again."""
    finding, record = await _find_out(call, tool), call.record
    if isinstance(finding, Wait):
        return finding
    if (happened := finding.happened) is None:
        return give_up(call, "")

    def note(task: Task) -> None:
        stored = task.call(call.number)
        stored.resolve_doubt(happened=happened)
        if happened and stored.callback:
            stored.callback.receipt = finding.result.text

    if happened and not record.callback:
        return replace(finding.result, also=note)
    if happened or record.failures < call.agent.settings.retries.default.maximum_attempts:
        await call.change(note)
        return Wait(0)  # It now waits for its callback, or is made again with its key and its approval.
    return Done("error", f"The call did not take effect, in {record.failures} attempts.", also=note)


def give_up(call: CallContext, cause: str) -> Next:
    """Make the outcome unknown. A deferred call waits instead, as its answer may still come."""
    callback = call.record.callback
    return deferred.wait_for_answer(call, callback, None) if callback else Done("unknown", cause)


async def settle_after_end(call: CallContext) -> Wait | None:
    """The task ended during the call, so the call is checked and not made again. None once that is done."""
    finding = Finding(None)
    with suppress(ToolError):
        if tool := call.agent.toolbox.find(call.record.tool_call.name):
            finding = await _find_out(call, tool)
    if isinstance(finding, Wait):
        return finding
    happened, result = finding.happened, finding.result.text

    def close(task: Task) -> None:
        record = task.call(call.number)
        record.close() if happened is None else record.settle(result, "check", happened=happened)

    await call.change(close)
    return None


async def has_stopped_here(call: CallContext) -> bool:
    """Whether this process made the call's last try, and that is over. A check elsewhere waits for this."""
    record = call.record
    if record.check and record.maker == call.agent.store.owners.own_id:
        tool = call.agent.toolbox.find(record.tool_call.name)
        return tool is not None and await has_stopped(tool, call.use(tool.name, {}, record.key))
    return False


async def _find_out(call: CallContext, tool: Tool) -> Finding | Wait:
    return await find_out(call, tool, tool.check, await _use_of(call, tool)) if tool.check else Finding(None)


async def _use_of(call: CallContext, tool: Tool) -> ToolUse:
    """The call as its tool was given it."""
    record, url = call.record, deferred.url_of(call, call.record.callback)
    own, _ = binding.with_user(tool, read_arguments(record.arguments), call.task.user)
    use = call.use(tool.name, binding.with_call(tool, own | record.bound, record.key, url), record.key, url)
    return replace(use, files=files.opened(await files.of_tool(call, tool, use.arguments)))
