"""The OpenTelemetry SDK's side: providers and exporters. Only `observe` imports this."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SpanExporter,
    SpanExportResult,
)
from opentelemetry.util.re import parse_env_headers
from opentelemetry.util.types import Attributes

from tiny_harness.config.secret_names import may_hold_a_secret
from tiny_harness.errors import ConfigError
from tiny_harness.private_folder import make_private_folder
from tiny_harness.telemetry import names
from tiny_harness.telemetry.context import current_agent
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.metrics import prometheus_registry
from tiny_harness.telemetry.redaction import add_secrets, redact

if TYPE_CHECKING:
    from tiny_harness.config.settings import ObservabilitySettings

log = get_logger(__name__)

_FLUSH_SECONDS = 2
_OTLP_PREFIXES = ("OTEL_EXPORTER_OTLP_", "OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_METRICS_")


class Exports:
    """Installs the providers, for the life of the process. All exporting happens on daemon threads."""

    def __init__(self, settings: "ObservabilitySettings") -> None:
        self._flushes: list[Callable[[], object]] = []
        self._requests: SimpleQueue[threading.Event] = SimpleQueue()
        self._last_request: threading.Event | None = None
        add_secrets(_secret_headers())
        _report_ignored_variables()
        name = settings.service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
        resource = Resource.create({SERVICE_NAME: name or "tiny-harness"})
        self._export_spans(settings, resource)
        self._export_metrics(settings, resource)
        # The SDK's flush ignores its time-out, and it is too late to start a thread at exit.
        threading.Thread(target=self._flush_on_request, name="telemetry-flush", daemon=True).start()
        atexit.register(self.flush)

    def flush(self) -> None:
        if self._last_request and not self._last_request.is_set():
            return  # still stuck on a collector that does not answer
        self._last_request = done = threading.Event()
        self._requests.put(done)
        done.wait(_FLUSH_SECONDS)

    def _flush_on_request(self) -> None:
        while done := self._requests.get():
            for flush in self._flushes:
                with suppress(Exception):  # the exporter has logged it
                    flush()
            done.set()

    def _export_spans(self, settings: "ObservabilitySettings", resource: Resource) -> None:
        exporters = [_file_exporter(settings.trace_file)] if settings.trace_file else []
        if endpoint := _otlp_endpoint(settings, "traces"):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

            exporters.append(OTLPSpanExporter(endpoint))
        if exporters and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(TracerProvider(resource=resource, shutdown_on_exit=False))
        provider = trace.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            return
        from a2a.utils.telemetry import disable_tracing

        disable_tracing()  # four spans for every request, polls included
        provider.add_span_processor(_AgentStamp())
        delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else 1000  # a crash loses what is buffered
        for exporter in exporters:
            processor = BatchSpanProcessor(_Redacting(exporter), schedule_delay_millis=delay)
            provider.add_span_processor(processor)
            self._flushes.append(processor.force_flush)

    def _export_metrics(self, settings: "ObservabilitySettings", resource: Resource) -> None:
        if isinstance(metrics.get_meter_provider(), MeterProvider):
            return
        readers: list[MetricReader] = [
            PrometheusMetricReader(registry=prometheus_registry(), scope_info_enabled=False)
        ]
        if endpoint := _otlp_endpoint(settings, "metrics"):
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

            readers.append(PeriodicExportingMetricReader(OTLPMetricExporter(endpoint)))
            self._flushes.append(readers[-1].force_flush)
        metrics.set_meter_provider(MeterProvider(readers, resource, shutdown_on_exit=False))


def _secret_headers() -> Iterator[str]:
    """Beside a key, these variables hold plain words such as `dataset=production`."""
    for prefix in _OTLP_PREFIXES:
        for name, value in parse_env_headers(os.environ.get(f"{prefix}HEADERS", ""), liberal=True).items():
            if may_hold_a_secret(f"{name} {value}"):
                yield from (value, value.rpartition(" ")[2])


def _report_ignored_variables() -> None:
    for name in (f"{prefix}PROTOCOL" for prefix in _OTLP_PREFIXES):
        if (value := os.environ.get(name, "").strip()).lower() not in ("", "http/protobuf"):
            log.warning(
                "%s=%s is ignored: OTLP is sent only as http/protobuf. "
                "Use the collector's HTTP endpoint, usually on port 4318.",
                name,
                value,
            )
    for name in ("OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"):
        if (value := os.environ.get(name, "").strip()) not in ("", "otlp", "none"):
            log.warning("%s=%s is ignored: its only values here are otlp and none.", name, value)


def _otlp_endpoint(settings: "ObservabilitySettings", signal: str) -> str | None:
    if os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") == "none":
        return None
    exact = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    if exact and not settings.otlp_endpoint:
        return exact
    base = settings.otlp_endpoint or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return base and f"{base.rstrip('/').removesuffix('/v1/traces')}/v1/{signal}"


def _file_exporter(path: Path) -> SpanExporter:
    try:
        make_private_folder(path.parent)
        path.touch(mode=0o600)
        file = path.open("a", encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"[o11y] trace_file {path} cannot be written: {error.strerror}. Name a file in a writable folder."
        ) from None
    return ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(indent=None) + "\n")


class _AgentStamp(SpanProcessor):
    """Names the agent on spans that libraries and tools start on its behalf."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if (agent_id := current_agent.get()) and names.AGENT_ID not in (span.attributes or ()):
            span.set_attribute(names.AGENT_ID, agent_id)


class _Redacting(SpanExporter):
    """Libraries put error texts and tracebacks on their spans as they find them."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([_redacted(span) for span in spans])

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _redacted(span: ReadableSpan) -> ReadableSpan:
    description = span.status.description
    return ReadableSpan(
        name=redact(span.name),
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=_clean(span.attributes),
        events=[
            Event(redact(event.name), _clean(event.attributes), event.timestamp) for event in span.events
        ],
        links=span.links,
        kind=span.kind,
        status=trace.Status(span.status.status_code, description and redact(description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _clean(attributes: Attributes) -> Attributes:
    """A list or table that holds a secret becomes its redacted text."""
    cleaned = dict(attributes or {})
    for key, value in cleaned.items():
        if (safe := redact(text := str(value))) != text:
            cleaned[key] = safe
    return cleaned
