"""Names and schemas that every provider accepts, whatever the tool's author wrote."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Sequence

from jsonschema import Draft202012Validator
from pydantic import JsonValue

from tiny_harness.agent.tools.tool import Tool
from tiny_harness.task.files import FILE_KEYWORD
from tiny_harness.task.transcript import JsonObject

_VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "not", "enum", "const", "$ref")
_HOLDS_A_SCHEMA = ("items", "additionalProperties", "contains", "not", "if", "then", "else")
_HOLDS_A_LIST = (*_COMBINATORS, "prefixItems")
_HOLDS_A_MAP = ("properties", "patternProperties", "$defs", "definitions")
_META_SCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)


def by_portable_name(tools: Sequence[Tool], reserved: Collection[str]) -> dict[str, Tool]:
    """Each tool under its own name, else `source_name`, else that with a hash.

    A name that two tools want goes to neither, so the result does not depend on their order.
    """
    named: dict[str, Tool] = {}
    waiting = list(tools)
    for propose in (_own_name, _source_and_name):
        wanted = Counter(map(propose, waiting))
        free = {name for name, count in wanted.items() if count == 1 and _VALID_NAME.fullmatch(name)}
        free -= {*reserved, *named}
        named |= {propose(tool): tool for tool in waiting if propose(tool) in free}
        waiting = [tool for tool in waiting if propose(tool) not in free]
    for tool in waiting:
        digest = hashlib.sha256(tool.qualified_name.encode()).hexdigest()[:8]
        named[f"{_source_and_name(tool)[:55]}_{digest}"] = tool
    return dict(sorted(named.items()))


def _own_name(tool: Tool) -> str:
    return tool.name


def _source_and_name(tool: Tool) -> str:
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", tool.qualified_name)


def portable_schema(schema: JsonObject) -> JsonObject:
    """A valid 2020-12 schema with a plain object at the top. It may accept more than the original."""
    top = _object(_repaired(schema))
    properties, required = _object(top.get("properties")), _list(top.get("required"))
    for branch in [top, *(_object(item) for key in _COMBINATORS for item in _list(top.get(key)))]:
        target = _referenced(branch, top)
        properties = _object(target.get("properties")) | _object(branch.get("properties")) | properties
        if branch is top or branch in _list(top.get("allOf")):
            wanted = [*_list(target.get("required")), *_list(branch.get("required"))]
            required = [*required, *(name for name in wanted if name not in required)]
    portable = {key: value for key, value in top.items() if key not in _REFUSED_AT_THE_TOP}
    portable |= {"type": "object", "properties": properties}
    if required:
        portable["required"] = required
    return portable


def _repaired(schema: JsonValue) -> JsonValue:
    if isinstance(schema, bool):
        return schema
    node = {key: value for key, value in _object(schema).items() if key not in ("$schema", FILE_KEYWORD)}
    if isinstance(node.get("items"), list):  # A tuple, as drafts before 2020-12 spell it.
        node["prefixItems"] = node.pop("items")
    for key, value in node.items():
        if key in _HOLDS_A_SCHEMA:
            node[key] = _repaired(value)
        elif key in _HOLDS_A_LIST:
            node[key] = [_repaired(item) for item in _list(value)]
        elif key in _HOLDS_A_MAP:
            node[key] = {name: _repaired(item) for name, item in _object(value).items()}
    node = {key: value for key, value in node.items() if _is_valid_keyword(key, value)}
    types = _list(node.get("type")) or [node.get("type")]
    if "array" in types and not isinstance(node.get("items"), dict):
        node["items"] = {}
    if "object" in types:
        node.setdefault("properties", {})
    return node


def _is_valid_keyword(key: str, value: JsonValue) -> bool:
    if key in _HOLDS_A_LIST:
        return bool(value)
    return key in _HOLDS_A_SCHEMA or key in _HOLDS_A_MAP or _META_SCHEMA.is_valid({key: value})  # pyright: ignore[reportUnknownMemberType]


def _referenced(node: JsonObject, top: JsonObject) -> JsonObject:
    match str(node.get("$ref")).split("/"):
        case ["#", section, name]:
            return _object(_object(top.get(section)).get(name))
        case _:
            return {}


def _object(value: JsonValue) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _list(value: JsonValue) -> list[JsonValue]:
    return value if isinstance(value, list) else []
