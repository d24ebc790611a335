"""The spans of one agent, and the measurements that go with them."""

import time
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from opentelemetry.metrics import Histogram
from opentelemetry.trace import Span, SpanKind, StatusCode, use_span

from tiny_harness.errors import root_cause
from tiny_harness.telemetry import metrics, names
from tiny_harness.telemetry.context import current_task
from tiny_harness.telemetry.redaction import redact
from tiny_harness.telemetry.trace_ids import (
    TraceIds,
    as_parent,
    begin_trace,
    choose_ids,
    current_tracer,
    start_stored_span,
    trace_headers,
    within,
)

if TYPE_CHECKING:
    from tiny_harness.config.settings import Settings

__all__ = ["MAX_CONTENT", "Call", "TraceIds", "Tracing", "begin_trace", "trace_headers", "within"]

MAX_CONTENT = 32_000
_MESSAGES = (names.INPUT_MESSAGES, names.OUTPUT_MESSAGES)


class Counts(Protocol):
    """A `Usage`, which this layer cannot import."""

    @property
    def input_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...
    @property
    def cached_input_tokens(self) -> int: ...
    @property
    def cache_write_tokens(self) -> int: ...
    @property
    def cost_usd(self) -> float | None: ...


class Call:
    """A model or tool call in progress."""

    def __init__(self, span: Span, labels: dict[str, str], content_keys: tuple[str, ...]) -> None:
        self.labels = labels
        self._span = span
        self._content_keys = content_keys
        self._began = time.monotonic()
        self._spoke = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def first_token(self) -> None:
        """Only the first call counts."""
        if not self._spoke:
            self._spoke = True
            self._span.set_attribute(names.TIME_TO_FIRST_CHUNK, self.elapsed)
            metrics.time_to_first_token.record(self.elapsed, self.labels)

    def answered(self, usage: Counts, instructions: str, *, is_fallback: bool) -> None:
        self._span.set_attributes({**_counted(usage), names.INSTRUCTIONS: instructions})
        metrics.token_usage.record(usage.input_tokens, {**self.labels, names.TOKEN_TYPE: "input"})
        metrics.token_usage.record(usage.output_tokens, {**self.labels, names.TOKEN_TYPE: "output"})
        if usage.cached_input_tokens:
            metrics.cached_tokens.add(usage.cached_input_tokens, self.labels)
        if usage.cost_usd is None:
            metrics.unpriced_tokens.add(usage.input_tokens + usage.output_tokens, self.labels)
        else:
            metrics.cost.add(usage.cost_usd, self.labels)
        if is_fallback:
            metrics.fallbacks.add(1, self.labels)

    def approved(self, approval_id: str, by: str, *, edited: bool) -> None:
        self._span.set_attributes(
            {names.APPROVAL_ID: approval_id, names.APPROVAL_BY: by, names.APPROVAL_EDITED: edited}
        )

    def outcome(self, outcome: str) -> None:
        self.labels[names.TOOL_OUTCOME] = outcome
        if outcome != "ok":
            self.fail(outcome)

    def fail(self, error_type: str, description: str = "") -> None:
        self.labels[names.ERROR_TYPE] = error_type
        self._span.set_status(StatusCode.ERROR, redact(description)[:1000] or None)

    def content(self, input: Callable[[], str], output: Callable[[], str]) -> None:
        """The functions are called only with `capture_content`. The caller cuts messages, which are JSON."""
        if self._content_keys and self._span.is_recording():
            for key, text in zip(self._content_keys, (input, output), strict=True):
                self._span.set_attribute(key, redact(text())[: None if key in _MESSAGES else MAX_CONTENT])


class Tracing:
    def __init__(self, settings: "Settings") -> None:
        self._agent = {names.AGENT_ID: settings.agent.id}
        self._name = settings.name
        self._capture = settings.o11y.capture_content

    def task_ended(
        self,
        ids: TraceIds,
        *,
        task_id: str,
        context_id: str,
        state: str,
        started_at: float,
        ended_at: float,
        usage: Counts,
        chain_cost: float | None = None,
        user_id: str = "",
    ) -> None:
        labels = {**self._agent, names.TASK_STATE: state}
        if state in ("FAILED", "REJECTED"):
            labels[names.ERROR_TYPE] = state.lower()
        details: dict[str, str | float] = {
            names.OPERATION: "invoke_agent",
            names.AGENT_NAME: self._name,
            names.TASK_ID: task_id,
            names.CONVERSATION_ID: context_id,
            **_counted(usage),
        }
        if user_id:
            details[names.USER_ID] = user_id
        if chain_cost is not None:
            details[names.CHAIN_COST] = chain_cost
            metrics.chain_cost.record(chain_cost, self._agent)
        _emit(ids, f"invoke_agent {self._name}", labels | details, started_at, ended_at)
        metrics.task_duration.record(max(0.0, ended_at - started_at), labels)

    @contextmanager
    def model_call(self, ids: TraceIds, *, provider: str, model: str, context_id: str) -> Generator[Call]:
        labels = {**self._agent, names.OPERATION: "chat", names.PROVIDER: provider, names.MODEL: model}
        attributes = labels | _place(context_id)
        span = current_tracer().start_span(f"chat {model}", as_parent(ids), SpanKind.CLIENT, attributes)
        with self._running(span, labels, _MESSAGES, metrics.model_duration) as call:
            yield call

    @contextmanager
    def tool_call(
        self, ids: TraceIds, *, name: str, qualified_name: str, call_id: str, context_id: str
    ) -> Generator[Call]:
        labels = {**self._agent, names.TOOL_NAME: name, names.TOOL_QUALIFIED_NAME: qualified_name}
        attributes = labels | _tool_details(call_id, context_id)
        span = current_tracer().start_span(f"execute_tool {name}", as_parent(ids), attributes=attributes)
        content = (names.TOOL_ARGUMENTS, names.TOOL_RESULT)
        with self._running(span, labels, content, metrics.tool_duration) as call:
            yield call

    def audited(
        self,
        ids: TraceIds,
        *,
        event: str,
        task_id: str,
        tool: str | None,
        approval_id: str | None,
        by: str | None,
        arguments: Callable[[], str],
    ) -> None:
        """An entry of the audit record, as a span of no length. The task's own is not open to take it."""
        about = {names.AUDIT_EVENT: event, names.TASK_ID: task_id}
        optional = {names.TOOL_NAME: tool, names.APPROVAL_ID: approval_id, names.APPROVAL_BY: by}
        known = {key: value for key, value in optional.items() if value}
        span = current_tracer().start_span(
            f"audit {event}", as_parent(ids), attributes=self._agent | about | known
        )
        if self._capture and span.is_recording():
            span.set_attribute(names.TOOL_ARGUMENTS, redact(arguments())[:MAX_CONTENT])
        span.end()

    def begin_child(self, ids: TraceIds) -> TraceIds:
        """Ids for a delegation's span. Store them, and send them to the peer with `trace_headers`."""
        return choose_ids(as_parent(ids)) if ids.span_id else ids

    def delegation_ended(
        self,
        child_ids: TraceIds,
        *,
        name: str,
        peer_id: str,
        call_id: str,
        context_id: str,
        outcome: str,
        started_at: float,
        ended_at: float,
    ) -> None:
        labels = {**self._agent, names.TOOL_NAME: name, names.PEER_ID: peer_id, names.TOOL_OUTCOME: outcome}
        if outcome != "ok":
            labels[names.ERROR_TYPE] = outcome
        attributes = labels | _tool_details(call_id, context_id)
        _emit(child_ids, f"execute_tool {name}", attributes, started_at, ended_at)
        metrics.tool_duration.record(max(0.0, ended_at - started_at), labels)

    @contextmanager
    def _running(
        self, span: Span, labels: dict[str, str], content_keys: tuple[str, str], duration: Histogram
    ) -> Generator[Call]:
        call = Call(span, labels, content_keys if self._capture else ())
        # The SDK's own record of an exception is not redacted.
        with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield call
            except BaseException as error:
                cause = root_cause(error)
                # A tool's error text is content; a model's is the provider's diagnosis.
                shown = self._capture or names.TOOL_NAME not in labels
                call.fail(type(cause).__name__, str(cause) if shown else "")
                raise
            finally:
                span.set_attributes(call.labels)
                duration.record(call.elapsed, call.labels)


def _counted(usage: Counts) -> dict[str, float]:
    return {
        names.INPUT_TOKENS: usage.input_tokens,
        names.OUTPUT_TOKENS: usage.output_tokens,
        names.CACHED_TOKENS: usage.cached_input_tokens,
        names.CACHE_WRITE_TOKENS: usage.cache_write_tokens,
        **({} if usage.cost_usd is None else {names.COST: usage.cost_usd}),
    }


def _place(context_id: str) -> dict[str, str]:
    task_id = current_task.get()
    return {names.CONVERSATION_ID: context_id} | ({names.TASK_ID: task_id} if task_id else {})


def _tool_details(call_id: str, context_id: str) -> dict[str, str]:
    return {names.OPERATION: "execute_tool", names.TOOL_CALL_ID: call_id, **_place(context_id)}


def _emit(
    ids: TraceIds, name: str, attributes: Mapping[str, str | float], started_at: float, ended_at: float
) -> None:
    span = start_stored_span(ids, name, started_at)
    span.set_attributes(attributes)
    if names.ERROR_TYPE in attributes:
        span.set_status(StatusCode.ERROR)
    span.end(int(ended_at * 1e9))
