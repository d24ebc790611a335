"""A deferred tool's call after its request has gone out: it waits for the post to its callback URL."""

import time

from tiny_harness.agent.tools.returned import Returned
from tiny_harness.agent.tools.tool import Tool
from tiny_harness.calls.context import CallContext, Done, Park
from tiny_harness.task.outside import Callback
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import JsonObject
from tiny_harness.task.waiting import Waiting, moment


def callback_for(call: CallContext, tool: Tool) -> Callback | None:
    """The one of its first try, or else a new one."""
    if call.record.callback or tool.deferred_seconds is None:
        return call.record.callback
    return Callback(expires_at=time.time() + tool.deferred_seconds)


def url_of(call: CallContext, callback: Callback | None) -> str | None:
    return callback and f"{call.agent.url}/callbacks/{call.id}/{callback.token}"


def wait_for_answer(call: CallContext, callback: Callback, receipt: str | None) -> Park:
    """Without a receipt, the request may or may not have gone out."""

    def keep_receipt(task: Task) -> None:
        record = task.call(call.number)
        if record.callback:
            record.callback.receipt, record.interrupted = receipt or "", receipt is None

    return Park(Waiting("callback", moment(callback.expires_at), call.record.tool), also=keep_receipt)


async def resume(call: CallContext, callback: Callback, arguments: JsonObject) -> Done | Park:
    """It needs nothing of the tool, which may be gone by now."""
    record = call.record
    if callback.is_answered:
        use = call.use(record.tool, arguments | record.bound, record.key)
        screened = await call.agent.toolbox.screen(use, Returned(callback.answer))
        return Done("ok", call.untrusted(screened.text))
    if not callback.has_expired:
        return wait_for_answer(call, callback, callback.receipt or None)
    receipt = (
        f" The request had been made, and its receipt was:\n{callback.receipt}" if callback.receipt else ""
    )
    return Done("error", f"No answer came before the call expired.{receipt}")
