"""One tool call of a task: check it, get approval, make it at most once, store its result."""

import json
from contextlib import suppress

import anyio

from tiny_harness.agent.agent import Agent
from tiny_harness.agent.ask_peer import ask_peer, withdraw
from tiny_harness.agent.builtins import ASK_PARTICIPANT, ASK_PEER_PARAMETERS, UPDATE_PLAN
from tiny_harness.agent.open_call import OpenCall
from tiny_harness.agent.tools.arguments import parse_arguments
from tiny_harness.agent.tools.tool import (
    OutcomeUnknown,
    Tool,
    ToolDenied,
    ToolError,
    ToolUnavailable,
    ToolUse,
)
from tiny_harness.task.calls import Waiting
from tiny_harness.task.requests import Request
from tiny_harness.task.states import Overtaken
from tiny_harness.task.task import OUTCOME_UNKNOWN, Task
from tiny_harness.task.transcript import JsonObject, Outcome
from tiny_harness.telemetry.spans import within


async def advance_call(agent: Agent, task_id: str, number: int) -> tuple[Task, float | None]:
    """Take the call as far as it can go. If the task still has it open, come back after the seconds given."""
    call = OpenCall(agent, await agent.store.get(task_id), number)
    try:
        with within(call.task.trace), suppress(Overtaken):
            if call.task.budget.seconds_left == 0:
                await call.change(Task.enforce_deadline)
            if not agent.stopping.is_set():
                await (withdraw(call) if call.task.state.terminal else _dispatch(call))
    except Waiting as waiting:
        task = call.task
        return task, waiting.seconds if task.state.terminal else task.budget.within_deadline(waiting.seconds)
    return call.task, 0


async def _dispatch(call: OpenCall) -> None:
    name, arguments = call.record.tool_call.name, call.record.tool_call.arguments
    try:
        if name == ASK_PARTICIPANT.name:
            await _ask_participant(call, parse_arguments(arguments, ASK_PARTICIPANT.parameters))
        elif name == UPDATE_PLAN.name:
            await _update_plan(call, parse_arguments(arguments, UPDATE_PLAN.parameters))
        elif peer := call.agent.peers.get(name):
            await ask_peer(call, peer, parse_arguments(arguments, ASK_PEER_PARAMETERS))
        elif call.record.in_flight or call.number in call.task.stand_ins:
            # An earlier attempt began it and left no result, or its peer is no longer configured.
            await call.finish("unknown", OUTCOME_UNKNOWN)
        elif tool := call.agent.toolbox.find(name):
            await _use(call, tool, parse_arguments(arguments, tool.parameters))
        else:
            raise ToolError(f"There is no tool named {name:.100}.")
    except ToolError as error:
        await call.finish(_outcome_of(error), call.untrusted(str(error)))


async def _ask_participant(call: OpenCall, arguments: JsonObject) -> None:
    question, options = str(arguments["question"]), arguments.get("options")
    choices = tuple(map(str, options)) if isinstance(options, list) else ()
    response = await call.ask(
        Request("question", call.task.agent, question, call.request_id(question), choices)
    )
    await call.finish("ok", response.text)


async def _update_plan(call: OpenCall, arguments: JsonObject) -> None:
    steps = arguments["steps"] if isinstance(arguments["steps"], list) else []
    plan = [{"name": step["name"], "state": step["state"]} for step in steps if isinstance(step, dict)]
    await call.finish("ok", "The plan is updated.", also=lambda task: task.set_plan(plan))


async def _use(call: OpenCall, tool: Tool, arguments: JsonObject) -> None:
    agent, task = call.agent, call.task
    use = ToolUse(tool.name, arguments, task.id, task.context_id, task.reporter or None, call.id)
    await agent.toolbox.vet(use)
    fingerprint = await call.clear(
        tool.name,
        tool.qualified_name,
        arguments,
        needs_approval=tool.needs_approval,
        idempotent=tool.idempotent,
    )
    if not tool.idempotent:
        await call.change(lambda task: task.mark_in_flight(call.number, fingerprint))
    async with agent.store.watches.while_wanted(
        task, agent.stopping, stop_grace=agent.settings.server.stop_timeout
    ):
        outcome, text = await _run(call, tool, use)
        with anyio.CancelScope(shield=True):
            await call.finish(outcome, text, also=lambda task: task.name_call(call.number, tool.name))


async def _run(call: OpenCall, tool: Tool, use: ToolUse) -> tuple[Outcome, str]:
    with call.agent.tracing.tool_call(
        call.task.trace,
        name=tool.name,
        qualified_name=tool.qualified_name,
        call_id=call.record.tool_call.id,
        context_id=call.task.context_id,
    ) as span:
        outcome: Outcome
        try:
            outcome, text = "ok", await call.agent.toolbox.run(tool, use)
            text = text if tool.trusted else call.untrusted(text)
        except ToolError as error:
            outcome, text = _outcome_of(error), call.untrusted(str(error))
            interrupted = isinstance(error, OutcomeUnknown)
            if isinstance(error, ToolUnavailable) or (interrupted and tool.idempotent):
                await call.retry(in_doubt=False)
            elif interrupted:
                outcome, text = "unknown", f"{OUTCOME_UNKNOWN}\n{text}"
        span.outcome(outcome)
        span.content(lambda: json.dumps(use.arguments), lambda: text)
        return outcome, text


def _outcome_of(error: ToolError) -> Outcome:
    return "denied" if isinstance(error, ToolDenied) else "error"
