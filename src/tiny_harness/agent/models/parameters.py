"""Renames the tool parameters that a provider would refuse, such as `$top`, and renames its calls back.

Only the wire has the other names. Tools, approvals and the stored conversation have the tool's own.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import JsonValue

from tiny_harness.agent.models.json_fields import list_at, object_at, object_in, text_at
from tiny_harness.agent.models.protocol import ModelRequest, ToolSpec
from tiny_harness.task.transcript import JsonObject, Reply, ToolCall

_PLAIN = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_.-]+")

_Names = Mapping[str, str]


class PlainParameters:
    """Anthropic checks only the names at the top of a schema, so only those change."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._there = {tool.name: names for tool in tools if (names := _plain_names(tool))}
        self._back = {tool: {new: old for old, new in names.items()} for tool, names in self._there.items()}

    def applied(self, request: ModelRequest) -> ModelRequest:
        if not self._there:
            return request
        return replace(
            request,
            tools=[_renamed_tool(tool, self._there.get(tool.name, {})) for tool in request.tools],
            messages=[_renamed(m, self._there) if isinstance(m, Reply) else m for m in request.messages],
        )

    def undone(self, reply: Reply) -> Reply:
        return _renamed(reply, self._back) if self._back else reply


def _plain_names(tool: ToolSpec) -> _Names:
    properties = object_at(tool.parameters, "properties")
    names: dict[str, str] = {}
    for name in (name for name in properties if not _PLAIN.fullmatch(name)):
        plain = stem = _NOT_PLAIN.sub("_", name).strip("_")[:56] or "parameter"
        number = 1
        while plain in properties or plain in names.values():
            plain = f"{stem}_{(number := number + 1)}"
        names[name] = plain
    return names


def _renamed_tool(tool: ToolSpec, names: _Names) -> ToolSpec:
    if not names:
        return tool
    properties: JsonObject = {
        names.get(name, name): _described(schema, name) if name in names else schema
        for name, schema in object_at(tool.parameters, "properties").items()
    }
    required: list[JsonValue] = [names.get(str(name), name) for name in list_at(tool.parameters, "required")]
    return replace(tool, parameters=tool.parameters | {"properties": properties, "required": required})


def _described(schema: JsonValue, name: str) -> JsonValue:
    """Instructions and error messages use the tool's own name for the parameter, so the model is told it."""
    description = f"Stands for `{name}`. {text_at(schema, 'description')}".rstrip()
    return schema | {"description": description} if isinstance(schema, dict) else schema


def _renamed(reply: Reply, by_tool: Mapping[str, _Names]) -> Reply:
    return replace(
        reply, calls=tuple(_renamed_call(call, by_tool.get(call.name, {})) for call in reply.calls)
    )


def _renamed_call(call: ToolCall, names: _Names) -> ToolCall:
    arguments = (object_in(call.arguments) if names else None) or {}
    renamed = {names.get(name, name): value for name, value in arguments.items()}
    if renamed == arguments or len(renamed) < len(
        arguments
    ):  # Given under both names, it is left as written.
        return call
    return replace(call, arguments=json.dumps(renamed, ensure_ascii=False))
