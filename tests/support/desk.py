"""Agent files for tests of the real process, with a model that does what the message tells it to.

    "call NAME {json}"   calls that tool, then answers with the result
    "stall FILE"         streams "thinking", creates FILE.began, and answers once FILE exists
    anything else        answers "v1: <message>", or "v2: ..." if its instructions say "version two"

The `refund(path)` tool appends a line to `path` and returns once `path`.release exists.
"""

import json
from pathlib import Path

_BRAIN = '''
import anyio

from tiny_harness.task.transcript import Reply, ToolCall


async def appears(path):
    while not await anyio.Path(path).exists():
        await anyio.sleep(0.02)


async def refund(path: str) -> str:
    """Pay money back."""
    async with await anyio.open_file(path, "a") as effects:
        await effects.write("refunded\\n")
    await appears(path + ".release")
    return "refund made"


async def obey(request):
    last = request.messages[-1]
    if last.kind == "result":
        return Reply(f"{last.name} said ({last.outcome}): {last.text}")
    verb, _, rest = last.text.partition(" ")
    if verb == "call":
        name, _, arguments = rest.partition(" ")
        return Reply(calls=(ToolCall(name, arguments or "{}"),))
    if verb == "stall":
        request.emit("thinking")
        await anyio.Path(rest + ".began").touch()
        await appears(rest)
        request.emit(", done")
        return Reply("thinking, done")
    version = "v2" if "version two" in request.instructions else "v1"
    return Reply(f"{version}: {last.text}")


def model():
    return obey
'''

_ORDERS = '''
import gc

gc.disable()  # It starts and exits sooner.

from mcp.server import MCPServer

server = MCPServer("orders")


@server.tool()
def get_order(order: str) -> str:
    """Look an order up."""
    return f"Order {order} shipped with Harbour Couriers"


gc.freeze()
server.run()
'''

REFUND_TOOL = '[tools]\npython = ["brain.py:refund"]\n'
ORDERS_SERVER = '[mcp.orders]\ncommand = "python"\nargs = ["orders.py"]\n'


def write_agent(folder: Path, name, more="", *, agent_id=..., instructions="version one"):
    """Write `<name>.toml`, whose id is its name unless `agent_id` says otherwise. None leaves the default."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "brain.py").write_text(_BRAIN)
    (folder / "orders.py").write_text(_ORDERS)
    agent_id = name if agent_id is ... else agent_id
    id_line = f'id = "{agent_id}"\n' if agent_id else ""
    path = folder / f"{name}.toml"
    path.write_text(
        f'[agent]\n{id_line}instructions = "{instructions}"\n[model]\nfactory = "brain.py:model"\n{more}'
    )
    return path


def remote(address, queue=None):
    return f'[temporal]\naddress = "{address}"\n' + (f'task_queue = "{queue}"\n' if queue else "")


def call(name, **arguments):
    return f"call {name} {json.dumps(arguments, default=str)}"
