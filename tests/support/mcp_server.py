"""An MCP server with tools that misbehave on request.

Run it with no argument for stdio, or with `http FD` to serve on an inherited listening socket.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("test", log_level="WARNING")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def about(ctx: Context) -> dict:
    return {"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd(), "meta": ctx.request_context.meta}


@server.tool()
def refuse() -> str:
    raise ToolError("the shop is closed")


@server.tool()
def crash(path: str) -> str:
    with Path(path).open("a") as effects:
        effects.write("effect\n")
    os._exit(1)


@server.tool()
def time_out() -> str:
    raise TimeoutError


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


@server.tool(structured_output=False)
def flood(size: int) -> str:
    return "x" * size


@server.tool()
def picture() -> list:
    return ["a caption", Image(data=b"png", format="png")]


@server.tool()
def complain(variable: str) -> str:
    print(f"my key is {os.environ[variable]}", file=sys.stderr, flush=True)
    return "done"


@server.tool()
def dig_in() -> dict:
    """From now on neither this process nor its new child ends at the end of input, or by SIGTERM."""
    global stubborn
    stubborn = True
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], stdin=subprocess.DEVNULL)
    return {"pids": [os.getpid(), child.pid]}


def require_token(app):
    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer open-sesame") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    return guarded


if __name__ == "__main__":
    if sys.argv[1:2] == ["http"]:
        import uvicorn

        config = uvicorn.Config(require_token(server.streamable_http_app()), log_level="warning")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
    else:
        stubborn = False
        signal.signal(signal.SIGTERM, lambda *_: stubborn or os._exit(0))
        print("a banner that does not belong on stdout", flush=True)
        server.run()
        while stubborn:
            signal.pause()
