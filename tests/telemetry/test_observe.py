"""`observe` changes the whole process, so each of these runs in a process of its own."""

import json
import os
import socket
import subprocess
import sys
from textwrap import dedent

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.collector import collecting

KEY = "sk-observed-0123456789"
TRACE, CALLER = "ab" * 16, "cd" * 8
PRELUDE = f"""
import json, logging, os, sys
from opentelemetry import trace
from tiny_harness import Usage
from tiny_harness.config.settings import Settings
from tiny_harness.telemetry import metrics
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.observe import observe
from tiny_harness.telemetry.spans import TraceIds, Tracing, begin_trace, trace_headers

key = os.environ["OPENAI_API_KEY"]
settings = Settings(agent=dict(id="desk", name="Desk"), openai=dict(model="m"), o11y=json.loads(sys.argv[1]))
tracing = Tracing(settings)
caller = dict(traceparent="00-{TRACE}-{CALLER}-01")

def one_task(ids):
    with tracing.model_call(ids, provider="openai", model="m", context_id="c") as call:
        call.first_token()
        call.answered(Usage(100, 7), "digest", is_fallback=False)
        call.content(lambda: "my question " + key, lambda: "my answer")
    tool = dict(name="refund", qualified_name="orders.refund")
    with tracing.tool_call(ids, call_id="1", context_id="c", **tool) as call:
        call.outcome("denied")
    times = dict(started_at=10, ended_at=70)
    tracing.task_ended(ids, task_id="t", context_id="c", state="COMPLETED", usage=Usage(100, 7), **times)
"""


def run(program, *, env=(), code=0, **o11y):
    command = [sys.executable, "-c", PRELUDE + dedent(program), json.dumps(o11y, default=str)]
    environment = {**os.environ, "OPENAI_API_KEY": KEY, **dict(env)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == code, done.stderr
    return done


def spans_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_line_is_redacted_json_and_no_library_logs_a_body():
    done = run(
        """
        import threading, warnings
        from google.protobuf.json_format import ParseError
        observe(settings)
        logging.getLogger("shop").debug("host %s", key)
        logging.getLogger("shop").info("bad format %d", key)
        logging.getLogger("openai").setLevel("DEBUG")
        for library in ("openai._base_client", "httpx", "a2a.server", "sse_starlette.sse", "mcp.client"):
            logging.getLogger(library).info("push-token")
        logging.getLogger("a2a.utils").warning("Parse error: %s", "push-token")
        logging.getLogger("a2a.server").error("Error in stream", exc_info=ParseError("push-token"))
        logging.getLogger("a2a.server").error("Unhandled exception", exc_info=OSError(key))
        warnings.warn(key)
        thread = threading.Thread(target=int, args=[key])
        thread.start()
        thread.join()
        raise RuntimeError(key)
        """,
        code=1,
        log_level="DEBUG",
    )
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert [line["level"] for line in lines] == ["DEBUG", "INFO", "ERROR", "WARNING", "CRITICAL", "CRITICAL"]
    assert all("[redacted]" in str(line) for line in lines)
    assert KEY not in done.stderr
    assert "push-token" not in done.stderr


def test_without_observe_nothing_is_set_up_and_the_callers_trace_passes_through():
    done = run("""
        one_task(begin_trace({}))
        assert begin_trace({}) == begin_trace(dict(traceparent="nonsense")) == TraceIds()
        assert trace_headers(tracing.begin_child(begin_trace(caller))) == caller
        print(logging.root.handlers, "opentelemetry.sdk.trace" in sys.modules)
    """)
    assert (done.stdout, done.stderr) == ("[] False\n", "")


def test_spans_and_metrics_reach_the_collector_at_exit_without_content():
    with collecting() as collector:
        done = run(
            """
            import anyio, time
            observe(settings)
            one_task(begin_trace(caller))
            one_task(begin_trace(dict(traceparent=caller["traceparent"][:-2] + "00")))
            metrics.set_task_counts("desk", dict(WORKING=2))
            metrics.set_task_counts("desk", dict(COMPLETED=2))
            metrics.set_task_counts("gone", dict(WORKING=1))
            metrics.forget_agent("gone")

            async def scrape_after_a_stall():
                async with anyio.create_task_group() as group:
                    group.start_soon(metrics.watch_event_loop, lambda: ["desk"])
                    await anyio.wait_all_tasks_blocked()
                    time.sleep(0.7)
                    await anyio.sleep(0.01)
                    with metrics.open_stream("desk"):
                        print(metrics.prometheus_text()[0].decode())
                    group.cancel_scope.cancel()

            anyio.run(scrape_after_a_stall)
            """,
            env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": "support-desk"},
        )
    chat, tool, task = collector.spans
    assert [span.name for span in collector.trace(TRACE)] == [
        "chat m",
        "execute_tool refund",
        "invoke_agent Desk",
    ]
    assert (chat.parent_id, tool.parent_id, task.parent_id) == (task.id, task.id, CALLER)
    assert (task.start, task.end) == (10, 70)
    assert (chat.attributes["gen_ai.usage.input_tokens"], tool.attributes["error.type"]) == (100, "denied")
    assert b"my question" not in collector.bodies["/v1/traces"]
    assert b"support-desk" in collector.bodies["/v1/metrics"]

    def values(name):
        families = text_string_to_metric_families(done.stdout)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert {sample.labels["gen_ai_agent_id"] for sample in samples} == {"desk"}
        return sorted(sample.value for sample in samples)

    assert values("tiny_harness_tasks") == [0, 2]
    assert values("tiny_harness_task_duration_seconds_sum") == [120]
    assert values("tiny_harness_tool_duration_seconds_count") == [2]
    assert values("gen_ai_client_operation_duration_seconds_count") == [2]
    assert values("gen_ai_client_operation_time_to_first_chunk_seconds_count") == [2]
    assert values("gen_ai_client_token_usage_sum") == [14, 200]
    assert values("tiny_harness_open_streams") == [1]
    assert values("tiny_harness_event_loop_lag_seconds")[0] > 0


def test_the_trace_file_holds_redacted_content_and_library_spans_name_the_agent(tmp_path):
    path = tmp_path / "new" / "spans.jsonl"
    run(
        """
        observe(settings)
        observe(settings)
        one_task(begin_trace({}))
        library = trace.get_tracer("library")
        with acting_as("desk"), library.start_as_current_span(key, attributes=dict(a=[key])):
            raise OSError(key)
        """,
        code=1,
        trace_file=path,
        capture_content=True,
    )
    spans = spans_in(path)
    assert [span["attributes"]["gen_ai.agent.id"] for span in spans] == ["desk"] * 4
    assert spans[0]["attributes"]["gen_ai.input.messages"] == "my question [redacted]"
    assert spans[1]["attributes"]["tiny_harness.tool.qualified_name"] == "orders.refund"
    assert (spans[2]["parent_id"], spans[2]["context"]["span_id"]) == (None, spans[0]["parent_id"])
    assert KEY not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0


def test_a_hosts_provider_gets_the_spans_under_its_own_and_without_secrets():
    done = run("""
        from contextlib import suppress
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
        from tiny_harness.telemetry.redaction import add_secrets
        add_secrets([key])
        provider = TracerProvider()
        exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with provider.get_tracer("host").start_as_current_span("POST /agents/desk"):
            assert begin_trace(caller).parent_id == caller["traceparent"].split("-")[2]
            ids = begin_trace(trace_headers())
        one_task(ids)
        with suppress(OSError), tracing.model_call(ids, provider="openai", model="m", context_id="c"):
            raise OSError(key)
    """)
    request, _, _, task, failed = map(json.loads, done.stdout.splitlines())
    assert task["parent_id"] == request["context"]["span_id"]
    assert (failed["attributes"]["error.type"], failed["status"]["description"]) == ("OSError", "[redacted]")
    assert failed["events"] == []


@pytest.mark.timeout(60)
def test_a_collector_that_never_answers_holds_up_neither_the_exit_nor_the_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run(
            "observe(settings); one_task(begin_trace({}))",
            env={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"},
            otlp_endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}",
            trace_file=tmp_path / "spans.jsonl",
        )
    assert len(spans_in(tmp_path / "spans.jsonl")) == 3


def test_a_trace_file_that_cannot_be_written_is_named(tmp_path):
    assert "trace_file" in run("observe(settings)", code=1, trace_file=tmp_path).stderr
