"""A server's list of tools, read one tool at a time, so that an odd one costs the others nothing."""

from contextlib import suppress

import anyio
from mcp import Client, types
from mcp.shared.exceptions import MCPError
from pydantic import JsonValue

from tiny_harness.task.transcript import JsonObject

_UNDECLARED_SECONDS = 5


async def list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is not None:
        return await _all_pages(client)
    # Some servers have tools and do not declare them.
    with anyio.move_on_after(_UNDECLARED_SECONDS), suppress(MCPError):
        return await _all_pages(client)
    return []


async def _all_pages(client: Client) -> list[types.Tool]:
    # An empty cursor is valid. A server that means the end by it only repeats its first page.
    tools: dict[str, types.Tool] = {}
    followed: set[str | None] = set()
    cursor = None
    while cursor not in followed:
        followed.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor
    return list(tools.values())


def usable_page(page: JsonObject, skipped: dict[str, str]) -> JsonObject:
    """The page as the SDK will accept it. The reason for each tool that is left out goes into `skipped`."""
    entries = page.get("tools") or []  # Go writes an empty list as null.
    if not isinstance(entries, list):
        return page
    tools: list[JsonValue] = []
    for entry in entries:
        match entry:
            case {"name": str(name), "execution": {"taskSupport": "required"}}:
                skipped[name] = "it can only be run as an MCP task, and those are not supported"
            case {"name": str(name)} if name:
                if (schema := _object_schema(entry.get("inputSchema"))) is None:
                    skipped[name] = "its inputSchema does not describe an object"
                else:
                    tools.append({"name": name, "inputSchema": schema, **_details(entry)})
            case _:
                skipped["without a name"] = "every tool needs one"
    return {**page, "tools": tools}


def _details(entry: JsonObject) -> JsonObject:
    """Only what is used, so that a mistake in an icon or an output schema does no harm."""
    details: JsonObject = {
        key: entry[key] for key in ("title", "description") if isinstance(entry.get(key), str)
    }
    if isinstance(hints := entry.get("annotations"), dict):
        details["annotations"] = {key: hints.get(key) is True for key in ("readOnlyHint", "idempotentHint")}
    return details


def _object_schema(schema: JsonValue) -> JsonObject | None:
    schema = schema or {}
    if not isinstance(schema, dict):
        return None
    kind = schema.get("type") or "object"
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        return None
    repaired = {key: value for key, value in schema.items() if key not in ("properties", "required")}
    if isinstance(properties := schema.get("properties"), dict):
        repaired["properties"] = {
            name: each if isinstance(each, dict | bool) else {} for name, each in properties.items()
        }
    if isinstance(required := schema.get("required"), list):
        repaired["required"] = [name for name in required if isinstance(name, str)]
    if not isinstance(schema.get("$schema", ""), str):
        del repaired["$schema"]
    return repaired | {"type": "object"}
