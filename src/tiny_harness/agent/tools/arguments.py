"""Checks what a model wrote against a tool's schema, before anything runs."""

import json
from itertools import islice
from typing import cast

from jsonschema import Draft202012Validator, validators
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from pydantic import JsonValue
from pydantic_core import from_json
from referencing import Registry

from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.task.files import FILE_KEYWORD
from tiny_harness.task.transcript import JsonObject
from tiny_harness.telemetry.logs import get_logger

logger = get_logger(__name__)

_MAX_PROBLEMS = 5
CORRECT_THEM = "The tool did not run. Correct the arguments and call it again"
NO_SUCH_TOOL = "There is no tool named"


def parse_arguments(text: str, schema: JsonObject) -> JsonObject:
    """The arguments as an object, or a `ToolError` that tells the model what to correct."""
    check_arguments(arguments := read_arguments(text), schema)
    return arguments


def read_arguments(text: str) -> JsonObject:
    try:
        arguments: JsonValue = from_json(text.strip() or "{}", allow_inf_nan=False)
        json.dumps(arguments, allow_nan=False)  # 1e400 has just been read as infinity.
    except (ValueError, TypeError) as error:
        raise invalid_arguments([f"they are not complete JSON ({error})"]) from None
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, dict):
        raise invalid_arguments(["they must be one JSON object"])
    return arguments


def check_arguments(arguments: JsonObject, schema: JsonObject) -> None:
    if problems := schema_problems(arguments, schema):
        raise invalid_arguments(problems)


def named_files(arguments: JsonObject, schema: JsonObject) -> list[str]:
    """The strings that stand where the schema wants a file."""
    names: list[str] = []

    def note(_validator: object, _mark: object, value: object, _schema: object) -> None:
        if isinstance(value, str):
            names.append(value)

    noting = cast(type[Validator], validators.extend(Draft202012Validator, {FILE_KEYWORD: note}))  # pyright: ignore[reportUnknownMemberType]
    list(noting(schema, registry=Registry()).iter_errors(arguments))
    return names


def invalid_arguments(problems: list[str]) -> ToolError:
    # A problem quotes the value, which may be huge, between its place and its cause.
    short = [each if len(each) <= 300 else f"{each[:100]} … {each[-200:]}" for each in problems]
    listed = "; ".join(short[:_MAX_PROBLEMS])
    return ToolError(f"{CORRECT_THEM}: {listed}")


def schema_problems(arguments: JsonObject, schema: JsonObject) -> list[str]:
    try:
        # With no registry of its own, jsonschema would fetch any URL that a server puts in a $ref.
        validator = validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())
        errors = list(islice(validator.iter_errors(arguments), _MAX_PROBLEMS))
    except Exception as error:
        # A broken schema is not the model's to correct. The tool still checks its own input.
        logger.warning("a tool's schema cannot be evaluated, so its arguments go unchecked: %.200s", error)
        return []
    return [f"{error.json_path[2:]}: {error.message}" if error.path else error.message for error in errors]
