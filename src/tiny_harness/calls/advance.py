"""Take one call as far as it can go: hand it to its kind, and store what that returns."""

import time

from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.builtins import ASK_PARTICIPANT, ASK_PEER_PARAMETERS, UPDATE_PLAN
from tiny_harness.agent.tools.arguments import parse_arguments
from tiny_harness.agent.tools.tool import ToolDenied, ToolError
from tiny_harness.calls.context import Ask, CallContext, Done, Next, Retry, Wait
from tiny_harness.calls.delegation import abandon, delegate, trace_end, withdraw
from tiny_harness.calls.plan import update_plan
from tiny_harness.calls.question import ask_participant
from tiny_harness.calls.tool import use_tool
from tiny_harness.task import progress
from tiny_harness.task.states import CallState, Overtaken
from tiny_harness.task.task import Task
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)


async def advance(attempt: Attempt, number: int) -> None:
    call = CallContext(attempt, number)
    news_seen = call.record.news
    if call.record.state is CallState.RUNNING:  # The store took the mark, but never said so.
        await call.change(lambda task: task.call(number).interrupt())
    step = await (withdraw(call) if call.record.state is CallState.WITHDRAWING else _by_kind(call))

    def wait(task: Task, seconds: float | None) -> None:
        task.call(number).wait(None if seconds is None else time.time() + seconds, news_seen)

    match step:
        case Ask(request):
            await call.change(lambda task: (progress.ask(task, number, request), wait(task, None)))
        case Wait(seconds):
            await call.change(lambda task: wait(task, seconds))
        case Retry(seconds, maybe_happened, uses_attempt):
            at = time.time() + seconds
            await call.change(
                lambda task: task.call(number).fail(
                    at, maybe_happened=maybe_happened, uses_attempt=uses_attempt
                )
            )
        case Done():
            await _finish(call, step)
        case None:
            pass


async def _by_kind(call: CallContext) -> Next:
    name, arguments = call.record.tool_call.name, call.record.tool_call.arguments
    try:
        if name == ASK_PARTICIPANT.name:
            return ask_participant(call, parse_arguments(arguments, ASK_PARTICIPANT.parameters))
        if name == UPDATE_PLAN.name:
            return update_plan(parse_arguments(arguments, UPDATE_PLAN.parameters))
        if peer := call.agent.peers.get(name):
            return await delegate(call, peer, parse_arguments(arguments, ASK_PEER_PARAMETERS))
        if call.record.delegation:
            return await abandon(call)
        if tool := call.agent.toolbox.find(name):
            return await use_tool(call, tool, parse_arguments(arguments, tool.parameters))
        raise ToolError(f"There is no tool named {name:.100}.")
    except ToolError as error:
        return Done("denied" if isinstance(error, ToolDenied) else "error", call.untrusted(str(error)))


async def _finish(call: CallContext, done: Done) -> None:
    def finish(task: Task) -> None:
        if done.also:
            done.also(task)
        progress.finish_call(task, call.number, done.outcome, done.text)

    try:
        before = call.record
        await call.change(finish)
    except Overtaken:
        # Only a tool's success is news to whoever overtook us. They find out the rest by themselves.
        if done.outcome == "ok" and not done.also:
            await _report_late(call, done.text)
        raise
    if call.record.entry.outcome == "unknown":
        log.warning("the outcome of a call to %s is unknown", before.tool)
    if before.delegation:
        trace_end(call, before.delegation)


async def _report_late(call: CallContext, text: str) -> None:
    store, task_id = call.agent.store, call.task.id
    await call.attempt.insist(
        lambda: store.change(task_id, lambda task: progress.take_late_result(task, call.number, text))
    )
    log.warning("call %d succeeded after its task had moved on", call.number)
