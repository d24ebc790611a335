"""The standard OTEL_* variables, in a process of its own because `observe` sets up the whole process."""

import json
import os
import subprocess
import sys

PROGRAM = """
import sys
from tiny_harness.agent.tools.results import capped
from tiny_harness.config import Settings
from tiny_harness.telemetry.observe import observe

observe(Settings())
print(capped(sys.argv[1], 1000))
"""


def run(result="", **env):
    command = [sys.executable, "-c", PROGRAM, result]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=90, check=True
    )


def test_only_the_secret_headers_are_removed_from_a_result():
    headers = "dataset=production,api-key=hunter,x-team=0f3c9a7e5b1d48c2,Authorization=Basic%20ZGVzazpwdw=="
    done = run("production hunter 0f3c9a7e5b1d48c2 ZGVzazpwdw==", OTEL_EXPORTER_OTLP_HEADERS=headers)
    assert done.stdout == "production [redacted] [redacted] [redacted]\n"
    assert done.stderr == ""


def test_a_protocol_or_exporter_that_is_not_supported_is_reported_at_the_start():
    done = run(
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
        OTEL_EXPORTER_OTLP_METRICS_PROTOCOL="http/protobuf",
        OTEL_TRACES_EXPORTER="zipkin",
    )
    protocol, exporter = (json.loads(line)["msg"] for line in done.stderr.splitlines())
    assert protocol.startswith("OTEL_EXPORTER_OTLP_PROTOCOL=grpc is ignored") and "4318" in protocol
    assert exporter.startswith("OTEL_TRACES_EXPORTER=zipkin is ignored")
