"""A shop on version 1 of the SDK. Its arguments are a transport and, for HTTP, a socket's descriptor."""

import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP

server = FastMCP("shop", log_level="WARNING")


@server.tool()
def refund(order: str) -> str:
    return f"Refunded {order}."


@server.tool()
def parcels() -> list[dict[str, str]]:
    return [{"id": "P1"}, {"id": "P2"}]


if sys.argv[1] == "stdio":
    server.run()
else:
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[2]))])
