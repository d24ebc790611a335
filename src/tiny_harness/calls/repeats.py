"""Telling that a call is the same as an earlier one which may already have taken effect."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from tiny_harness.task.calls import Call
from tiny_harness.task.files import Attachment
from tiny_harness.task.transcript import JsonObject


@dataclass(frozen=True)
class Fingerprint:
    tool: str
    """Its qualified name."""
    exact: str
    """Of the arguments as the model wrote them. An approval is bound to this one."""
    plain: str
    """The same for 900.0 as for 900, with or without a default, and however a file is named."""

    @classmethod
    def of(
        cls, full_name: str, arguments: JsonObject, schema: JsonObject, files: Mapping[str, Attachment] = {}
    ) -> "Fingerprint":
        plain = _plain(_with_ids(arguments, files) if files else arguments, schema, schema)
        return cls(full_name, _digest(full_name, arguments), _digest(full_name, plain))

    def is_exactly(self, full_name: str, arguments: JsonValue) -> bool:
        return self.exact == _digest(full_name, arguments)


@dataclass(frozen=True)
class Doubts:
    keys: frozenset[str] = frozenset()
    """Of the same calls that ended unknown, unless a repeat with that key succeeded."""
    under_way: bool = False
    """Another task has begun the same call, and has no outcome yet."""
    finished: frozenset[str] = frozenset()
    """Under a retry: the keys of the same calls that succeeded, and whose results cannot stand in for it."""
    is_forgotten: bool = False
    """Under a retry: an earlier try has been deleted, and may have made any call."""

    @classmethod
    def among(cls, same_calls: Collection[Call]) -> "Doubts":
        answered = {call.key for call in same_calls if call.entry.outcome == "ok"}
        doubted = [call for call in same_calls if call.in_doubt and call.key not in answered]
        keys = frozenset(call.key for call in doubted if call.entry.outcome)
        return cls(keys, any(not call.entry.outcome for call in doubted))


def _digest(full_name: str, arguments: JsonValue) -> str:
    text = json.dumps(arguments, ensure_ascii=False, sort_keys=True)
    return hashlib.sha256(f"{full_name} {text}".encode(errors="replace")).hexdigest()


def _with_ids(value: JsonValue, files: Mapping[str, Attachment]) -> JsonValue:
    match value:
        case str() if value in files:
            return files[value].id
        case list():
            return [_with_ids(item, files) for item in value]
        case dict():
            return {name: _with_ids(item, files) for name, item in value.items()}
        case _:
            return value


def _plain(value: JsonValue, schema: JsonValue, root: JsonObject) -> JsonValue:
    match value:
        case float() if value.is_integer():
            return int(value)
        case list():
            return [_plain(item, _keyword(schema, "items", root), root) for item in value]
        case dict():
            properties = _keyword(schema, "properties", root)
            schemas = properties if isinstance(properties, dict) else {}
            return {
                name: _plain(item, schemas.get(name), root)
                for name, item in value.items()
                if item != _keyword(schemas.get(name), "default", root)
            }
        case _:
            return value


def _keyword(schema: JsonValue, name: str, root: JsonObject) -> JsonValue:
    """Also from the schema of a nested model, which may be optional."""
    if not isinstance(schema, dict):
        return None
    choices, definitions = schema.get("anyOf"), root.get("$defs")
    found = [schema, *(choices if isinstance(choices, list) else ())]
    if isinstance(definitions, dict):
        references = [str(each.get("$ref")) for each in found if isinstance(each, dict)]
        found += [definitions.get(each.removeprefix("#/$defs/")) for each in references]
    return next((each[name] for each in found if isinstance(each, dict) and name in each), None)
