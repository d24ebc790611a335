"""Every instrument. They report to the process's meter provider, and do nothing until there is one."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, NoReturn

import anyio
from opentelemetry.metrics import CallbackOptions, Histogram, Observation, get_meter

from tiny_harness.telemetry import names

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_LAG_INTERVAL = 0.5
_LAG_WINDOW = 30

_meter = get_meter(names.SCOPE)
_task_counts: dict[str, Mapping[str, int]] = {}
_loop_lag: dict[str, float] = {}
_streams = Counter[str]()
_unknown_calls: dict[str, int] = {}
_settlements: dict[str, Mapping[tuple[str, bool], int]] = {}


def _seconds(name: str, description: str, *, factor: int = 2) -> Histogram:
    buckets = [0.01 * factor**power for power in range(14)]
    return _meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=buckets)


# These run on an exporter's thread, hence the copies.
def _observe_tasks(_: CallbackOptions) -> Iterable[Observation]:
    for agent_id, counts in _task_counts.copy().items():
        for state, count in counts.items():
            yield Observation(count, {names.AGENT_ID: agent_id, names.TASK_STATE: state})


def _observe_streams(_: CallbackOptions) -> Iterable[Observation]:
    return [
        Observation(_streams[agent_id], {names.AGENT_ID: agent_id}) for agent_id in {*_task_counts, *_streams}
    ]


def _observe_unknown(_: CallbackOptions) -> Iterable[Observation]:
    return [
        Observation(count, {names.AGENT_ID: agent_id}) for agent_id, count in _unknown_calls.copy().items()
    ]


def _observe_settlements(_: CallbackOptions) -> Iterable[Observation]:
    for agent_id, counts in _settlements.copy().items():
        for (via, happened), count in counts.items():
            labels = {names.SETTLED_VIA: via, names.SETTLED_HAPPENED: str(happened).lower()}
            yield Observation(count, {names.AGENT_ID: agent_id, **labels})


def _observe_lag(_: CallbackOptions) -> Iterable[Observation]:
    return [Observation(lag, {names.AGENT_ID: agent_id}) for agent_id, lag in _loop_lag.copy().items()]


task_duration = _seconds("tiny_harness.task.duration", "From a task's acceptance to its end", factor=3)
tool_duration = _seconds("tiny_harness.tool.duration", "Length of a tool call or a delegation")
model_duration = _seconds("gen_ai.client.operation.duration", "Length of a model call")
time_to_first_token = _seconds("gen_ai.client.operation.time_to_first_chunk", "Wait for a model's first text")
token_usage = _meter.create_histogram(
    "gen_ai.client.token.usage",
    "{token}",
    "Tokens of a model call",
    explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
)
cached_tokens = _meter.create_counter("tiny_harness.cached_tokens", "{token}", "Input read from a cache")
unpriced_tokens = _meter.create_counter("tiny_harness.unpriced_tokens", "{token}", "Tokens of unknown cost")
cost = _meter.create_counter("tiny_harness.cost_usd", "{USD}", "What model calls have cost")
chain_cost = _meter.create_histogram(
    "tiny_harness.chain.cost_usd",
    "{USD}",
    "What a task cost, with all that it delegated",
    explicit_bucket_boundaries_advisory=[0.0001 * 3**power for power in range(14)],
)
fallbacks = _meter.create_counter("tiny_harness.fallbacks", "{call}", "Model calls that a fallback answered")
_meter.create_observable_gauge(
    "tiny_harness.open_streams", [_observe_streams], "{stream}", "Attached clients"
)
_meter.create_observable_gauge("tiny_harness.tasks", [_observe_tasks], "{task}", "Stored tasks by state")
_meter.create_observable_gauge(
    "tiny_harness.unknown_calls",
    [_observe_unknown],
    "{call}",
    "Stored calls whose unknown outcome is not settled",
)
_meter.create_observable_counter(
    "tiny_harness.settlements", [_observe_settlements], "{call}", "Unknown outcomes that became known"
)
_meter.create_observable_gauge(
    "tiny_harness.event_loop.lag", [_observe_lag], "s", f"Longest stall in the last {_LAG_WINDOW} seconds"
)


@contextmanager
def open_stream(agent_id: str) -> Generator[None]:
    _streams[agent_id] += 1
    try:
        yield
    finally:
        _streams[agent_id] -= 1
        if not _streams[agent_id]:
            del _streams[agent_id]


def set_task_counts(agent_id: str, counts: Mapping[str, int]) -> None:
    # A state that has emptied reports zero; a series that vanished would look like a failed scrape.
    _task_counts[agent_id] = {**dict.fromkeys(_task_counts.get(agent_id, ()), 0), **counts}


def set_settlements(agent_id: str, unknown: int, settled: Mapping[tuple[str, bool], int]) -> None:
    _unknown_calls[agent_id], _settlements[agent_id] = unknown, settled


def forget_agent(agent_id: str) -> None:
    for values in (_task_counts, _loop_lag, _unknown_calls, _settlements):
        values.pop(agent_id, None)


async def watch_event_loop(agent_ids: Callable[[], Iterable[str]]) -> NoReturn:
    """Measures how late a timer fires, and reports it for each agent that lives on this loop."""
    recent = deque([0.0], maxlen=int(_LAG_WINDOW / _LAG_INTERVAL))
    while True:
        _loop_lag.update(dict.fromkeys(agent_ids(), max(recent)))
        due = time.monotonic() + _LAG_INTERVAL
        await anyio.sleep(_LAG_INTERVAL)
        recent.append(max(0.0, time.monotonic() - due))


@cache
def prometheus_registry() -> "CollectorRegistry":
    """Our own, which `observe` feeds, so that a host's default registry stays as it is."""
    from prometheus_client import CollectorRegistry, ProcessCollector

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def prometheus_text() -> tuple[bytes, str]:
    """The body and content type of a scrape."""
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

    return generate_latest(prometheus_registry()), CONTENT_TYPE_PLAIN_0_0_4
