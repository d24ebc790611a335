"""The model server and our agents, as real processes."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.process import Process
from tiny_harness import Settings

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

AGENT = """
agent.id = "agent-{number}"
openai = {{ model = "instant", base_url = "{model_url}", timeout = "1h" }}
server.rate_limit_per_minute = 1_000_000
budget.max_steps = 1000
"""
DELEGATES = 'agents = [{ id = "agent-1" }]\n'
MCP_TOOL = f'mcp.orders = {{ command = "python", args = ["{HERE}/tool_server.py"] }}\n'


@contextmanager
def child(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def model_server():
    with (
        socket.create_server(("127.0.0.1", 0)) as sock,
        child([sys.executable, HERE / "model.py", str(sock.fileno())], pass_fds=[sock.fileno()]),
    ):
        yield f"http://127.0.0.1:{sock.getsockname()[1]}/v1"


class Rig:
    """A folder of agents on one provider. `extras` are further settings of the first few."""

    def __init__(self, folder, model_url, agents=5, extras=(DELEGATES + MCP_TOOL,)):
        self.folder, self.state = folder, folder / "state"
        folder.mkdir()
        for number in range(agents):
            extra = extras[number] if number < len(extras) else ""
            text = AGENT.format(number=number, model_url=model_url) + extra
            (folder / f"agent-{number}.toml").write_text(text)

    def service(self):
        return Process("supervise", self.folder, state_dir=self.state)

    def settings(self, number=0):
        return Settings.load(self.folder / f"agent-{number}.toml", overrides={"state_dir": self.state})


@contextmanager
def shop(folder, model_url, tool="look_up"):
    """The service, and the URL of agent-1, which has one Python tool. agent-0 delegates to it."""
    extras = (DELEGATES, f'tools.python = ["{HERE}/tools.py:{tool}"]\n')
    with Rig(folder, model_url, agents=2, extras=extras).service() as service:
        yield service, f"{service.url}/agents/agent-1"
