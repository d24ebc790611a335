"""Asking a provider to hold the answer to a schema. Each takes only a part of JSON Schema.

That only helps the model. The answer is validated against the whole schema afterwards.
"""

from pydantic import JsonValue

from tiny_harness.agent.builtins import ASK_PARTICIPANT, UPDATE_PLAN
from tiny_harness.agent.models.json_fields import list_at, object_at
from tiny_harness.agent.models.protocol import ModelRequest
from tiny_harness.agent.models.quirks import Quirk
from tiny_harness.agent.tools.portable import portable_schema
from tiny_harness.task.notes import WRONG_SHAPE
from tiny_harness.task.transcript import JsonObject

_KEPT = ("type", "description", "enum", "const", "required")


class _Open(Exception):
    """The schema allows what a closed one cannot express, such as keys of any name."""


def schema_to_send(request: ModelRequest, quirks: Quirk) -> JsonObject | None:
    schema = request.output_schema
    if schema and "$ref" in schema:  # A model that holds itself. Providers want the object at the top.
        defined = object_at(schema, "$defs")
        schema = object_at(defined, str(schema["$ref"]).rpartition("/")[2]).copy()
        schema["$defs"] = defined
    if not schema or schema.get("type") != "object" or Quirk.NO_OUTPUT_SCHEMA in quirks:
        return None
    has_tools = any(tool.name not in (ASK_PARTICIPANT.name, UPDATE_PLAN.name) for tool in request.tools)
    is_second_try = request.messages[-1].text.startswith(WRONG_SHAPE)
    return None if Quirk.SCHEMA_BLOCKS_TOOLS in quirks and has_tools and not is_second_try else schema


def for_openai(schema: JsonObject) -> JsonObject:
    """Strict mode needs every property to be required."""
    strict = closed(schema, all_required=True)
    return {"name": "answer", "schema": strict or portable_schema(schema), "strict": strict is not None}


def closed(schema: JsonObject, *, all_required: bool = False) -> JsonObject | None:
    """With no keys but those named, and without limits on numbers and lengths. None if that cannot be."""
    try:
        return _closed(schema, all_required)
    except _Open:
        return None


def _closed(node: JsonValue, all_required: bool) -> JsonObject:
    if not isinstance(node, dict) or node.keys() & {"allOf", "prefixItems", "patternProperties"}:
        raise _Open
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    kept = {key: node[key] for key in _KEPT if key in node}
    for key in ("properties", "$defs", "definitions"):
        if key in node:
            kept[key] = {name: _closed(each, all_required) for name, each in object_at(node, key).items()}
    if choices := list_at(node, "anyOf") or list_at(node, "oneOf"):
        kept["anyOf"] = [_closed(each, all_required) for each in choices]
    types, properties = list_at(node, "type") or [node.get("type")], object_at(node, "properties")
    if "array" in types:
        kept["items"] = _closed(node.get("items"), all_required)
    if "object" in types:
        if not properties or choices or node.get("additionalProperties"):
            raise _Open
        kept["additionalProperties"] = False
        if all_required:
            # With a default to fall back on, a model need not make a value up.
            optional = [each for name, each in properties.items() if name not in list_at(node, "required")]
            if not all(isinstance(each, dict) and "default" in each for each in optional):
                raise _Open
            kept["required"] = [*properties]
    if not kept.keys() & {"type", "enum", "const", "anyOf"}:
        raise _Open
    return kept
