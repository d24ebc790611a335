"""An MCP server with one tool. It is not marked idempotent, so each call pays for the durable mark."""

from mcp.server import MCPServer

server = MCPServer("orders")


@server.tool()
async def look_up(order: int) -> str:
    """Look the order up."""
    return "shipped"


if __name__ == "__main__":
    server.run()
