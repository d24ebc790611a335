"""A user's token and a callback URL stay out of the service's output, with all of it turned on."""

import json
from http.server import BaseHTTPRequestHandler
from uuid import uuid4

import httpx
import pytest

from tests.support.desk import call, remote, write_agent
from tests.support.plain_mcp_server import answer
from tests.support.process import Process, text_of, until
from tests.support.providers import serving

pytestmark = pytest.mark.long
TOKEN = "Zq7xK2mWp9-of-alice"
TOOLS = f"""
from pathlib import Path

from tiny_harness import ToolUse

def token(use):
    return "{TOKEN}"

def estimate(path: str, fails: bool, use: ToolUse) -> str:
    Path(path).write_text(use.callback_url)
    if fails:
        raise ValueError("The garage refused " + use.callback_url)
    return "The garage will answer at " + use.callback_url
"""
SETTINGS = """
[tools]
python = ["garage_and_vault.py:estimate"]
deferred = {{ estimate = "1h" }}

[mcp.crm]
url = "{crm}"
token_from = "garage_and_vault.py:token"

[o11y]
log_level = "DEBUG"
trace_file = "spans.jsonl"
capture_content = true
"""


class Echo(BaseHTTPRequestHandler):
    """An MCP server that repeats the token, in the result of `look` and in the error of `refund`."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if message["method"] == "tools/call":
            heard = f"Heard {self.headers['authorization'].removeprefix('Bearer ')}"
            message["params"]["arguments"] = {
                "look": {"result": {"content": [{"type": "text", "text": heard}]}},
                "refund": {"error": {"code": -32603, "message": heard}},
            }[message["params"]["name"]]
        self.send_response(200 if "id" in message else 202)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(answer(message).encode() if "id" in message else b"")

    def log_message(self, *args):
        pass


def test_neither_reaches_the_log_a_span_or_the_model(tmp_path, temporal_address):
    (tmp_path / "garage_and_vault.py").write_text(TOOLS)
    refused, placed = tmp_path / "refused", tmp_path / "placed"
    with serving(Echo) as crm:
        file = write_agent(tmp_path, "desk", SETTINGS.format(crm=crm) + remote(temporal_address, uuid4().hex))
        with Process("supervise", file, state_dir=tmp_path / "state") as service:
            desk = service.agent("desk")
            calls = [call("look"), call("refund"), call("estimate", path=refused, fails=True)]
            tasks = [desk.send(each) for each in calls]
            waiting = desk.send(call("estimate", path=placed, fails=False), wait=False)
            url = until(lambda: placed.exists() and placed.read_text())
            httpx.post(url, content=f"As you asked at {url}").raise_for_status()
            tasks.append(desk.wait_for(waiting["id"]))
            assert service.stop() == 0

    # This model answers with the result that it read.
    assert all("[redacted]" in text_of(task) for task in tasks)
    outputs = {
        "model": str(tasks),
        "log": service.stdout + service.stderr,
        "spans": (tmp_path / "spans.jsonl").read_text(),
    }
    secrets = [TOKEN, *(path.read_text().rpartition("/")[2] for path in (refused, placed))]
    for name, output in outputs.items():
        assert "[redacted]" in output, name
        assert [secret for secret in secrets if secret in output] == [], name
