"""Take one call as far as it can go: hand it to its kind, and store what that returns."""

import time

from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.builtins import ASK_PARTICIPANT, ASK_PEER_PARAMETERS, UPDATE_PLAN
from tiny_harness.agent.tools.arguments import parse_arguments, read_arguments
from tiny_harness.agent.tools.tool import ToolDenied, ToolError
from tiny_harness.calls.context import Ask, CallContext, Done, Next, Retry, Wait
from tiny_harness.calls.delegation import abandon, delegate, trace_end, withdraw
from tiny_harness.calls.plan import update_plan
from tiny_harness.calls.question import ask_participant
from tiny_harness.calls.tool import use_tool
from tiny_harness.task import progress
from tiny_harness.task.decisions import expire_requests
from tiny_harness.task.states import CallState, Overtaken
from tiny_harness.task.task import Task
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)


async def advance(attempt: Attempt, number: int) -> None:
    call = CallContext(attempt, number)
    if call.record.has_expired:
        await call.change(expire_requests)
    news_seen = call.record.news
    if call.record.state is CallState.RUNNING:  # The store took the mark, but never said so.
        await call.change(lambda task: task.call(number).interrupt())
    step = await (withdraw(call) if call.record.state is CallState.WITHDRAWING else _by_kind(call))
    match step:
        case Ask():
            await _ask(call, step, news_seen)
        case Wait(seconds):
            await call.change(lambda task: task.call(number).wait(time.time() + seconds, news_seen))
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
    name, arguments = call.record.tool_call.name, call.record.arguments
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
            return await use_tool(call, tool, read_arguments(arguments))
        raise ToolError(f"There is no tool named {name:.100}.")
    except ToolError as error:
        return Done("denied" if isinstance(error, ToolDenied) else "error", call.untrusted(str(error)))


async def _ask(call: CallContext, ask: Ask, news_seen: int) -> None:
    def put(task: Task) -> None:
        record = task.call(call.number)
        if record.news == news_seen:  # Otherwise a decision has just come in, and is looked at first.
            if ask.also:
                ask.also(task)
            progress.ask(task, call.number, ask.request, ask.terms)
            record.wait(ask.terms and ask.terms.expires_at, news_seen)

    await call.change(put)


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
