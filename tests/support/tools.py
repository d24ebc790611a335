"""Calls tools as the agent does, and writes plugin folders."""

import json
from pathlib import Path

from tiny_harness.agent.tools.arguments import parse_arguments
from tiny_harness.agent.tools.tool import ToolUse

MCP_SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": "python", "args": [MCP_SERVER]}
SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"


def plain_server(timeout=60, **options):
    """The `[mcp.*]` table of the server that is written by hand."""
    script = str(Path(__file__).with_name("plain_mcp_server.py"))
    return {"command": "python", "args": ["-S", script, json.dumps(options, default=str)], "timeout": timeout}


async def use_tool(toolbox, tool_name, /, **arguments):
    tool = toolbox.find(tool_name)
    checked = parse_arguments(json.dumps(arguments), tool.parameters)
    use = ToolUse(tool.name, checked, "task-1", "context-1", "alice", "key-1")
    await toolbox.vet(use)
    return (await toolbox.run(tool, use)).text


def offered(toolbox):
    return [spec.name for spec in toolbox.specs]


def skill(name, description="Explains a thing.", body="Do it well."):
    return {f"skills/{name}/SKILL.md": f"---\nname: {name}\ndescription: {description}\n---\n{body}\n"}


def write_plugin(folder, files=(), servers=None, **manifest):
    files = {
        "plugin.json": json.dumps({"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "kit", **manifest})
    } | dict(files)
    if servers is not None:
        files["mcp.json"] = json.dumps({"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": servers})
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
