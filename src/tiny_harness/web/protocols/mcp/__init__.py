"""MCP over Streamable HTTP, where the agent is one tool."""

from starlette.routing import Route

from tiny_harness.web.protocols import Protocol
from tiny_harness.web.protocols.mcp.routes import addressees, error, mcp

PROTOCOL = Protocol("MCP", "/mcp", [Route("/mcp", mcp, methods=["POST"])], error, addressees)
