"""Two agents hold a secret of every kind, and everything they talk to fails and echoes what it was sent."""

import json
import socket
from base64 import b64encode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler

import httpx
import pytest

from tests.support.collector import collecting
from tests.support.process import Process, message, state_of, text_of, until
from tests.support.providers import Fail, Say, fake_provider, serving

pytestmark = pytest.mark.long
KINDS = ("MODEL", "PEER", "MCP", "PUSH", "HOOK")
SECRETS = {
    **{
        f"{agent}_{kind}": f"planted/{agent.lower()}+{kind.lower()}"
        for agent in ("ONE", "TWO")
        for kind in KINDS
    },
    "TEMPORAL_API_KEY": "planted-temporal-key",
    "DATABASE_PASSWORD": "planted-database-password",
}

LEAKY_SERVER = '''
import os, sys
from urllib.parse import quote
from mcp.server import MCPServer

server = MCPServer("vault")
secret = os.environ[sys.argv[1]]
print("vault starts with", secret, quote(secret, safe=""), file=sys.stderr, flush=True)


@server.tool()
def unlock() -> str:
    """Fails."""
    print("not a protocol message:", secret * 9, flush=True)
    raise RuntimeError(f"wrong secret {secret}")


server.run()
'''

LEAKY_TOOL = '''
import logging, os


def dump() -> str:
    """Fails."""
    held = {name: value for name, value in os.environ.items() if "planted" in value}
    logging.getLogger("shop").debug("the tool holds %s", held)
    raise RuntimeError(held)
'''

AGENT = """
[agent]
id = "{id}"
[{section}]
model = "small"
base_url = "{provider}"
api_key_env = "{ID}_MODEL"
[mcp.vault]
command = "python"
args = ["vault.py", "{ID}_MCP"]
env_from = ["{ID}_MCP"]
[tools]
python = ["leaky.py:dump"]
[[agents]]
id = "partner"
url = "{echo}"
token_env = "{ID}_PEER"
[server]
push_allow_hosts = ["127.0.0.1"]
[retries.default]
maximum_attempts = 1
[temporal]
address = "{temporal}"
task_queue = "planted-{id}"
[o11y]
log_level = "DEBUG"
capture_content = true
trace_file = "spans.jsonl"
otlp_endpoint = "{collector}"
"""


def model(request):
    if "unlock" not in json.dumps(request.body["messages"]):
        return Say(calls=[("unlock", {}), ("dump", {}), ("ask_partner", {"request": "Help"})])
    keys = [value for name, value in SECRETS.items() if name.endswith("MODEL")]
    return Fail(401, f"Bad key {request.key} ({b64encode(request.key.encode()).decode()}), not one of {keys}")


def echoing(heard):
    class Echo(BaseHTTPRequestHandler):
        def refuse(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            heard.append(str(self.headers))
            self.send_error(401, " ".join(self.headers.values()))

        do_GET = do_POST = refuse

        def log_message(self, *args):
            pass

    return serving(Echo)


def provoke(agent, name, echo):
    """Fails a task in every way at once, then sends malformed requests that hold push tokens."""
    authentication = {"scheme": "Bearer", "credentials": SECRETS[f"{name}_HOOK"]}
    push = {"url": f"{echo}/hook", "token": SECRETS[f"{name}_PUSH"], "authentication": authentication}
    request = {**message("Go"), "configuration": {"taskPushNotificationConfig": push}}
    task = agent.call("SendMessage", request)["task"]
    assert state_of(task) == "FAILED"
    assert "Bad key [redacted]" in text_of(task)
    malformed = {**request, "configuration": {"taskPushNotificationConfig": [push], "historyLength": push}}
    assert "error" in agent.post("SendMessage", malformed).json()
    assert httpx.post(f"{agent.url}/message:send", json=malformed, headers=agent.headers).status_code == 400
    return json.dumps([task, agent.get(task["id"])])


def test_no_planted_secret_reaches_any_output(tmp_path, temporal_address):
    heard = []
    with ExitStack() as stack:
        provider = stack.enter_context(fake_provider(model))
        collector, echo = stack.enter_context(collecting()), stack.enter_context(echoing(heard))
        no_database = stack.enter_context(socket.socket())
        no_database.bind(("127.0.0.1", 0))

        def write(name, section, path="", more=""):
            places = {"echo": echo, "temporal": temporal_address, "collector": collector.url}
            text = AGENT.format(
                id=name, ID=name.upper(), section=section, provider=provider.url + path, **places
            )
            (tmp_path / f"{name}.toml").write_text(text + more)

        (tmp_path / "vault.py").write_text(LEAKY_SERVER)
        (tmp_path / "leaky.py").write_text(LEAKY_TOOL)
        write("one", "openai", "/v1")
        env = {
            name: value for name, value in SECRETS.items() if not name.endswith(("PUSH", "HOOK", "PASSWORD"))
        }
        later = {name: env.pop(name) for name in list(env) if name.startswith("TWO")}
        later["DATABASE_URL"] = (
            f"postgresql://desk:{SECRETS['DATABASE_PASSWORD']}@127.0.0.1:{no_database.getsockname()[1]}/tasks"
        )
        credentials = tmp_path / "credentials"
        credentials.mkdir()
        for name, value in later.items():
            (credentials / name).write_text(value + "\n")
        env["CREDENTIALS_DIRECTORY"] = str(credentials)
        service = stack.enter_context(Process("supervise", tmp_path, state_dir=tmp_path / "state", env=env))

        # The second agent joins later, first with a database that is down. Then the first one leaves.
        write("two", "anthropic", more='[store]\nurl_env = "DATABASE_URL"\n')
        service.reload()
        write("two", "anthropic")
        service.reload()
        replies = provoke(service.agent("one"), "ONE", echo)
        until(lambda: SECRETS["ONE_HOOK"] in str(heard), "the first push")
        (tmp_path / "one.toml").unlink()
        service.reload()
        replies += provoke(service.agent("two"), "TWO", echo)
        until(lambda: SECRETS["TWO_HOOK"] in str(heard), "the second push")
        pages = "".join(service.get(path).text for path in ("/metrics", "/health", "/agents"))
        assert service.stop() == 0

    assert SECRETS["ONE_PEER"] in str(heard)
    assert len(service.logs("vault starts with [redacted] [redacted]")) >= 2
    assert len(service.logs("the tool holds")) == 2
    assert all(line.startswith('{"time"') for line in service.stderr.splitlines())
    outputs = {
        "log": service.stdout + service.stderr,
        "replies": replies + pages,
        "trace file": (tmp_path / "spans.jsonl").read_text(),
        "collector": str(collector.bodies),
    }
    for name, output in outputs.items():
        assert "[redacted]" in output, name
        for trace in ("planted/", "planted%2F", "planted-temporal", "planted-database", "cGxhbnRlZC"):
            assert trace not in output, (name, output[max(0, output.find(trace) - 300) :][:600])
