"""One call of one model, with its time limit, its span and its price."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import anyio

from tiny_harness.agent.agent import Agent
from tiny_harness.agent.context import estimate, tokens
from tiny_harness.agent.models.lineup import Candidate
from tiny_harness.agent.models.protocol import ModelError, ModelRequest
from tiny_harness.agent.span_content import as_json
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import Reply, Source, Usage, bounded
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)


def limits_cost(agent: Agent, task: Task) -> bool:
    return agent.settings.budget.limits_cost or task.budget.max_cost is not None


async def call_model(
    agent: Agent,
    task: Task,
    model: Candidate,
    request: ModelRequest,
    write: Callable[[str], None],
    pay: Callable[[Source, Usage], None],
) -> Reply:
    """`pay` is told what the call used. Under a limit on cost, an answer that stops midway counts too."""
    said: list[str] = []

    def emit(text: str) -> None:
        span.first_token()
        said.append(text)
        write(text)

    request = model.addressed(replace(request, emit=emit, user=copy.deepcopy(task.user), task_id=task.id))
    source, is_limited = model.source(request.instructions), limits_cost(agent, task)
    with agent.tracing.model_call(
        task.trace, provider=model.provider, model=model.name, context_id=task.context_id
    ) as span:
        try:
            reply = await _ask(model, request)
        except BaseException:
            if is_limited and said:  # Or a user could read each answer and cancel it before its end.
                with anyio.CancelScope(shield=True):
                    usage = await _priced(_filled_in(Usage(), request, Reply("".join(said))), model)
                    span.answered(usage, source.instructions, is_fallback=False)
                    pay(source, usage)
            raise
        usage = bounded(reply.usage)
        if usage.cost_usd is None:
            usage = await _priced(_filled_in(usage, request, reply) if is_limited else usage, model)
        span.answered(usage, source.instructions, is_fallback=model.is_fallback)
        pay(source, usage)
        shown = [] if agent.on_answer else [reply]  # It has not been screened yet.
        span.content(lambda: as_json(request.messages), lambda: as_json(shown))
        return replace(reply, usage=usage, source=source)


async def _ask(model: Candidate, request: ModelRequest) -> Reply:
    try:
        # A provider times its own silences, so that a long answer may go on streaming.
        with anyio.fail_after(model.table.timeout if model.is_python else None):
            return await model.call(request)
    except ModelError:
        raise
    except TimeoutError:
        raise ModelError("The model did not answer in time.", retryable=True) from None
    except Exception as error:
        log.exception("the model raised")
        raise ModelError(f"The model raised {type(error).__name__}. See the agent's log.") from None


async def _priced(usage: Usage, model: Candidate) -> Usage:
    tariff = await model.tariff() if usage.total else None
    return replace(usage, cost_usd=tariff(usage)) if tariff else usage


def _filled_in(usage: Usage, request: ModelRequest, reply: Reply) -> Usage:
    """A call whose counts never came was not free."""
    if usage.input_tokens or (usage.output_tokens and reply.stop != "cut_off"):
        return usage
    return Usage(math.ceil(estimate(request)), usage.output_tokens or math.ceil(tokens(reply)))
