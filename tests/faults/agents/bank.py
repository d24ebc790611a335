"""An MCP server that is not idempotent: it notes each call's reference, and acts whether it is new or not.

Each effect is a line in the journal. It takes the garage's orders too, since a second server would slow
every start.
"""

import json
import os
import resource

import anyio
from mcp.server import MCPServer

server = MCPServer("bank", log_level="WARNING")
journal = os.open(os.environ["FAULTS_JOURNAL"], os.O_WRONLY | os.O_APPEND)


async def act(**effect):
    await anyio.sleep(0.1)  # So that kills fall on both sides of the effect.
    os.write(journal, f"{json.dumps(effect)}\n".encode())
    await anyio.sleep(0.3)
    return "done"


@server.tool()
async def refund(order: str, reference: str) -> str:
    """Pay money back."""
    return await act(kind="refund", order=order, reference=reference)


@server.tool()
async def refund_large(order: str, reference: str) -> str:
    """Pay much money back."""
    return await refund(order, reference)


@server.tool()
async def estimate(order: str, reference: str, reply_to: str) -> str:
    """Ask the garage for a price."""
    return await act(kind="estimate", order=order, reference=reference, reply_to=reply_to)


@server.tool()
async def estimate_urgent(order: str, reference: str, reply_to: str) -> str:
    """Ask the garage for a price, sooner than it can answer."""
    return await act(kind="estimate_urgent", order=order, reference=reference, reply_to=reply_to)


# Launched while the store is "full", it would inherit that limit.
_, ceiling = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (ceiling, ceiling))
server.run()
