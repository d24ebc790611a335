"""`[agent] output`: the shape that an answer must have."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import cast

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from jsonschema.validators import validator_for
from pydantic import JsonValue, TypeAdapter, ValidationError
from pydantic_core import from_json
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, Schema

from tiny_harness.concurrency import Threads
from tiny_harness.config import Settings
from tiny_harness.config.imports import import_object
from tiny_harness.config.origin import read_text
from tiny_harness.errors import ConfigError
from tiny_harness.task.files import FILE_KEYWORD
from tiny_harness.task.progress import TypedAnswer
from tiny_harness.task.requests import MAX_NESTING, nests_too_deep
from tiny_harness.task.transcript import JsonObject
from tiny_harness.telemetry.logs import get_logger

log = get_logger(__name__)

_THREADS = 8
_MAX_PROBLEMS = 10
_SHAPES = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_FENCED = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL | re.IGNORECASE)


class _Misfit(Exception):
    def __init__(self, *problems: str) -> None:
        # A problem may quote the value, which may be huge, between its place and its cause.
        short = (each if len(each) <= 300 else f"{each[:100]} … {each[-200:]}" for each in problems)
        super().__init__("; ".join([*short][:_MAX_PROBLEMS]))


class AnswerType:
    def __init__(self, schema: JsonObject, validate: Callable[[str], JsonValue], seconds: float) -> None:
        self.schema, self._validate = schema, validate
        self._threads = Threads(_THREADS, seconds)
        self.instructions = (
            "Your final answer must be JSON that fits this JSON Schema, with no other text. "
            f"Before that, call tools as usual.\n{json.dumps(schema, ensure_ascii=False)}"
        )

    async def read(self, text: str) -> TypedAnswer | None:
        """None if the type's own code failed, which the model cannot mend."""
        try:
            return TypedAnswer(str(await self._threads.run(partial(self._as_json, text.strip()))))
        except _Misfit as misfit:
            return TypedAnswer(problem=str(misfit))
        except Exception:
            log.exception("[agent] output could not validate an answer")
            return None

    def _as_json(self, text: str) -> str:
        text = unfenced(text)
        try:
            json.dumps(written := from_json(text, allow_inf_nan=False), allow_nan=False)
        except (ValueError, TypeError) as error:
            raise _Misfit(f"it is not JSON ({error})") from None
        if nests_too_deep(written):
            raise _Misfit(f"it nests over {MAX_NESTING} levels deep")
        value = self._validate(text)
        try:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            raise _Misfit("it has a number that is not finite") from None


def unfenced(text: str) -> str:
    """A second call changes nothing, so a screen and then the validator read the same JSON."""
    inner = fenced[1].strip() if (fenced := _FENCED.fullmatch(text := text.strip())) else text
    return text if _FENCED.fullmatch(inner) else inner


def load_answer_type(settings: Settings) -> AnswerType | None:
    """It blocks while the user's code is imported."""
    if (name := settings.agent.output) is None:
        return None
    try:
        schema, validate = _from_file(name) if name.lower().endswith(".json") else _from_type(name)
    except ConfigError as error:
        raise ConfigError(f"{settings.label_of('agent', 'output')}: [agent] output: {error}") from None
    return AnswerType(schema, validate, settings.tools.timeout)


def _from_type(name: str) -> tuple[JsonObject, Callable[[str], JsonValue]]:
    if inspect.isfunction(found := import_object(name)):
        raise ConfigError(f"{name} is a function. Name a type, such as a pydantic model.")
    try:
        adapter = TypeAdapter(cast(type[object], found))
        schema = adapter.json_schema()
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ConfigError(f"{name} is not a type that JSON can express: {cause}.") from None
    if f'"{FILE_KEYWORD}": true' in json.dumps(schema):
        raise ConfigError(f"{name} has a File, which an answer cannot hold. Return files from tools.")

    def validate(text: str) -> JsonValue:
        try:
            return adapter.dump_python(adapter.validate_json(text), mode="json", by_alias=True)
        except ValidationError as error:
            raise _Misfit(*(_at(each["loc"], each["msg"]) for each in error.errors())) from None

    return schema, validate


def _from_file(path: str) -> tuple[JsonObject, Callable[[str], JsonValue]]:
    try:
        schema: JsonValue = json.loads(read_text(Path(path)))
        if not isinstance(schema, dict):
            raise ValueError("must hold one JSON object.")
        if not schema.keys() & _SHAPES:
            raise ValueError('would allow any answer. It must be a JSON Schema, with "type" at its top.')
        kind = validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    except SchemaError as error:
        raise ConfigError(f"{path} is not a valid JSON Schema: {_at(error.path, error.message)}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} {error}") from None
    resolver = Registry[Schema]().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema, ensure_ascii=False)):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise ConfigError(
                f"{path} refers to {reference}, which it does not have. Other files are never fetched, "
                "so define it under $defs."
            ) from None
    formats = FormatChecker()
    formats.checks("date-time", ValueError)(_is_date_time)
    validator = kind(_exact(json.dumps(schema)), registry=Registry(), format_checker=formats)

    def validate(text: str) -> JsonValue:
        errors = validator.iter_errors(_exact(text))
        if problems := [_at(each.absolute_path, each.message) for each in errors]:
            raise _Misfit(*problems)
        return from_json(text)

    return schema, validate


def _at(place: Sequence[int | str], problem: str) -> str:
    return f"{'.'.join(map(str, place))}: {problem}" if place else problem


def _exact(text: str) -> JsonObject:
    """As a float, 19.99 is no multiple of 0.01."""
    return json.loads(
        text, parse_float=lambda digits: int(n) if (n := float(digits)).is_integer() else Decimal(digits)
    )


def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or datetime.fromisoformat(value.upper()).tzinfo is not None
