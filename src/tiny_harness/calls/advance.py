"""Take one call as far as it can go: hand it to its kind, and store what that returns."""

import time
from dataclasses import replace
from functools import partial

from tiny_harness.agent.attempt import Attempt
from tiny_harness.agent.builtins import ASK_PARTICIPANT, ASK_PEER_PARAMETERS, SLEEP, UPDATE_PLAN
from tiny_harness.agent.tools.arguments import NO_SUCH_TOOL, parse_arguments, read_arguments
from tiny_harness.agent.tools.tool import ToolDenied, ToolError
from tiny_harness.calls import deferred
from tiny_harness.calls.context import Ask, CallContext, Done, Next, Park, Retry, Wait
from tiny_harness.calls.delegation import abandon, delegate, trace_end, withdraw
from tiny_harness.calls.doubt import has_stopped_here, settle_after_end
from tiny_harness.calls.files import screened_files
from tiny_harness.calls.plan import update_plan
from tiny_harness.calls.question import ask_participant
from tiny_harness.calls.sleep import sleep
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
    if call.record.state is CallState.RUNNING:  # Its start was committed, but the store's answer was lost.
        await call.change(lambda task: task.call(number).interrupt())
    if call.record.state is not CallState.WITHDRAWING:
        result = await _by_kind(call)
    elif call.record.delegation:
        result = await withdraw(call)
    else:
        result = await settle_after_end(call)
    if isinstance(result, Done) and (files := await screened_files(call, result.files)):
        stored = await attempt.insist(lambda: call.agent.store.files.put(call.task.id, files))
        result = replace(result, files=stored)
    try:
        await _store(call, result, news_seen)
    except Overtaken:
        await _report_late(call, result)
        raise


async def _store(call: CallContext, result: Next | None, news_seen: int) -> None:
    number = call.number
    match result:
        case Ask():
            await _ask(call, result, news_seen)
        case Wait(seconds):
            await call.change(lambda task: task.call(number).wait(time.time() + seconds, news_seen))
        case Park():
            await _park(call, result)
        case Retry():
            await _retry(call, result)
        case Done():
            await _finish(call, result)
        case None:
            pass


async def _by_kind(call: CallContext) -> Next:
    name, arguments = call.record.tool_call.name, call.record.arguments
    try:
        if name == ASK_PARTICIPANT.name:
            return ask_participant(call, parse_arguments(arguments, ASK_PARTICIPANT.parameters))
        if (callback := call.record.callback) and callback.is_placed:
            return await deferred.resume(call, callback, read_arguments(arguments))
        if name == SLEEP.name and name in call.agent.settings.tools.builtin:
            return sleep(call, read_arguments(arguments))
        if name == UPDATE_PLAN.name:
            return update_plan(parse_arguments(arguments, UPDATE_PLAN.parameters))
        if peer := call.agent.peers.get(name):
            return await delegate(call, peer, parse_arguments(arguments, ASK_PEER_PARAMETERS))
        if call.record.delegation:
            return await abandon(call)
        if tool := call.agent.toolbox.find(name):
            return await use_tool(call, tool, read_arguments(arguments))
        raise ToolError(f"{NO_SUCH_TOOL} {name:.100}.")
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


async def _park(call: CallContext, park: Park) -> None:
    def put(task: Task) -> None:
        if park.also:
            park.also(task)
        progress.park(task, call.number, park.waiting)

    await call.change(put)


async def _retry(call: CallContext, retry: Retry) -> None:
    def fail(task: Task) -> None:
        record = task.call(call.number)
        at = 0 if record.callback and record.callback.is_answered else time.time() + retry.seconds
        record.fail(at, maybe_happened=retry.maybe_happened, uses_attempt=retry.uses_attempt)
        if record.check:
            record.check.is_due = retry.then_check

    await call.change(fail)


async def _finish(call: CallContext, done: Done) -> None:
    def finish(task: Task) -> None:
        record = task.call(call.number)
        if (
            done.outcome != "ok"
            and record.callback
            and record.callback.is_answered
            and not record.entry.outcome
        ):
            record.interrupt()  # A post has been accepted meanwhile, and it is the result.
            return
        if done.also:
            done.also(task)
        progress.finish_call(task, call.number, done.outcome, done.text, done.files)

    before = call.record
    await call.change(finish)
    if call.record.entry.outcome == "unknown":
        log.warning("the outcome of call %d, to %s, is unknown", call.number, before.tool)
    if before.delegation:
        trace_end(call, before.delegation)


async def _report_late(call: CallContext, result: Next | None) -> None:
    """The task has moved on. Still store that the tool succeeded, or else that it has stopped."""
    store = call.agent.store
    success = result if isinstance(result, Done) and result.outcome == "ok" and not result.also else None

    def report_stopped(task: Task) -> None:
        record = task.calls[call.number]
        if not (record.is_open and record.maker == store.owners.own_id):
            raise Overtaken
        record.maker = None

    if success:
        report = partial(
            progress.take_late_result, number=call.number, text=success.text, files=success.files
        )
        await call.attempt.insist(lambda: store.change(call.task.id, report))
        log.warning("call %d succeeded after its task had moved on", call.number)
    elif await has_stopped_here(call):
        await call.attempt.insist(lambda: store.change(call.task.id, report_stopped))
