"""The support desk as a real process, exporting to a loopback collector."""

import json
import socket
import time
from pathlib import Path

import httpx
import pytest

from tests.support.collector import collecting
from tests.support.process import Process, state_of, text_of

DESK = Path(__file__).parents[2] / "examples" / "support-desk"
CALLER = "cd" * 8


def front_desk(service, trace_id):
    return service.agent("front-desk", headers={"traceparent": f"00-{trace_id}-{CALLER}-01"})


def check_trace(collector, trace_id, tool):
    spans = collector.trace(trace_id)
    [call] = [span for span in spans if span.name == f"MCP send tools/call {tool}"]
    assert [(span.attributes["gen_ai.agent.id"], span.name) for span in collector.ancestry(call)] == [
        ("front-desk", "invoke_agent Front desk"),
        ("front-desk", "execute_tool ask_returns"),
        ("returns", "invoke_agent Returns desk"),
        ("returns", "execute_tool ask_refunds"),
        ("refunds", "invoke_agent Refunds"),
        ("refunds", f"execute_tool {tool}"),
        ("refunds", f"MCP send tools/call {tool}"),
    ]
    assert len({span.id for span in spans}) == len(spans) < 40
    assert {collector.ancestry(span)[0].parent_id for span in spans} == {CALLER}
    root = collector.ancestry(call)[0]
    assert all(root.start <= span.start < span.end <= root.end + 1 for span in spans)
    return root


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_request_is_one_trace_down_to_the_refund_tool_even_across_a_restart(tmp_path):
    small, large = "a1" * 16, "b2" * 16
    with (
        collecting() as collector,
        Process(
            "supervise", DESK, state_dir=tmp_path, env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        ) as service,
    ):
        refunded = front_desk(service, small).send("Please refund order 48213.")
        parked = front_desk(service, large).send("Please refund order 48214.")
        assert (state_of(refunded), state_of(parked)) == ("COMPLETED", "AUTH_REQUIRED")
        scrape = service.get("/metrics").text
        assert service.stop() == 0
        stopped_at, lines = time.time(), service.stderr.splitlines()

        service.start()
        inbox = f"{service.url}/agents/refunds/approvals"
        sam = {"X-Participant-Id": "sam", "X-Roles": "supervisor"}
        [approval] = httpx.get(inbox, headers=sam).json()["approvals"]
        httpx.post(f"{inbox}/{approval['id']}", headers=sam, json={"approved": True}).raise_for_status()
        assert "649" in text_of(front_desk(service, large).wait_for(parked["id"]))
        assert service.stop() == 0

    check_trace(collector, small, "refund")
    root = check_trace(collector, large, "refund")
    assert root.start < stopped_at < root.end
    assert all("gen_ai.agent.id" in span.attributes for span in collector.spans)
    assert b"Please refund" not in collector.bodies["/v1/traces"]
    assert 'tiny_harness_tasks{gen_ai_agent_id="refunds",tiny_harness_task_state="COMPLETED"} 1.0' in scrape

    records = [json.loads(line) for line in lines]
    assert [record for record in records if record["level"] != "INFO"] == []
    agents = sorted(record["agent"] for record in records if record.get("trace_id") == small)
    assert agents == ["front-desk", "order-lookup", "refunds", "returns"]


@pytest.mark.long
def test_the_service_answers_and_stops_while_its_collector_hangs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        with Process("supervise", DESK / "ledger.toml", state_dir=tmp_path, env=env) as service:
            silent.settimeout(60)
            ledger = service.agent("ledger", participant="front-desk")
            ledger.send("What is the status of order 48213?")
            with silent.accept()[0]:
                assert state_of(ledger.send("And order 48214?")) == "COMPLETED"
                assert service.stop() == 0
