"""Turns validation errors into lines that say what is wrong, where, and what to do."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from tiny_harness.config.document import MCP_POINTER, Location, is_list, is_table
from tiny_harness.config.layers import Layers, Source
from tiny_harness.config.secret_names import SECRET_NAME
from tiny_harness.config.spelling import closest
from tiny_harness.config.syntax import visible

NO_VARIABLES_HERE = "Variables expand only in a file's model names, URLs, address and namespace."

_HEADERS: dict[object, str] = {tuple: "[[{}]]", dict: "[{}.<name>]"}
_WORDING = {
    "missing": "is required.",
    "string_type": "must be text, in quotes.",
    "string_too_short": "must not be empty.",
    "int_type": "must be a whole number, without quotes.",
    "float_type": "must be a number, without quotes.",
    "finite_number": "must be a finite number.",
    "bool_type": "must be true or false, without quotes.",
    "tuple_type": 'must be a list, such as ["a", "b"].',
    "dict_type": "must be a table.",
    "model_type": "must be a table.",
    "greater_than": "must be more than {gt}.",
    "greater_than_equal": "must be at least {ge}.",
    "less_than_equal": "must be at most {le}.",
    "invalid-json-value": "must be something that JSON can hold. Put a date or a time in quotes.",
    "value_error": "{error}",
}


def _model_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)  # pyright: ignore[reportUnknownArgumentType]


def tables(model: type[BaseModel], path: tuple[str, ...] = ()) -> Iterator[tuple[str, type[BaseModel]]]:
    """Every table's header as a file has it, with its model. The top level's header is empty."""
    if not path:
        yield "", model
    for name, field in model.model_fields.items():
        if inner := _model_in(field.annotation):
            header = ".".join((*path, name))
            yield _HEADERS.get(get_origin(field.annotation), "[{}]").format(header), inner
            # A fallback's keys are told as those of its entry, so that a message has the entry's number.
            if name != "fallback":
                yield from tables(inner, (*path, name))


class Explainer:
    def __init__(self, root: type[BaseModel]) -> None:
        self._tables = dict(tables(root))

    def explain(self, errors: Sequence[ErrorDetails], layers: Layers, label: str) -> Iterator[str]:
        """Each line begins with the file that has the key, or else with `label`."""
        misspelt = {
            (*error["loc"][:-1], self._closest_key(error["loc"]))
            for error in errors
            if error["type"] == "extra_forbidden"
        }
        for error in errors:
            location = tuple(part for part in error["loc"] if part != "[key]")
            if error["type"] != "missing" or location not in misspelt:
                source = layers.source_of(location) or Source(label, location)
                problem = self._describe(error, source.location)
                yield f"{source.label}: {problem}{_on_variables(error, source)}"

    def _describe(self, error: ErrorDetails, location: Location) -> str:
        place, kind = self.place(location), error["type"]
        if kind == "extra_forbidden":
            return f"{place} is not a setting. {self._suggest(location, error['input'])}"
        if location[:1] == ("mcp",) and len(location) < 3 and kind in ("dict_type", "model_type"):
            return f"{place} is not a server. {MCP_POINTER}"
        if kind == "tuple_type" and place.startswith("[[") and place.endswith("]]"):
            return f"{place} is a list of tables. Write its header with double brackets."
        return f"{place} {visible(_word(error))}"

    def place(self, location: Location) -> str:
        """Such as `[openai] model`, `[mcp.orders] args #2` or `[[agents]] #1 url`."""
        header, depth = self._table_of(location)
        if "<name>" in header:
            header = header.replace("<name>", _quoted(location[depth - 1]))
        rest = (
            f" #{part + 1}" if isinstance(part, int) else f" {_quoted(part)}" for part in location[depth:]
        )
        return (header + "".join(rest)).strip()

    def _table_of(self, location: Location) -> tuple[str, int]:
        """The header of the innermost table that holds `location`, and how many of its parts that covers."""
        for header in reversed(self._tables):
            parts = header.strip("[]").split(".")
            if len(parts) <= len(location) and all(
                part in (found, "<name>") for part, found in zip(parts, location, strict=False)
            ):
                return header, len(parts)
        return "", 0

    def _keys_beside(self, location: Location) -> list[str]:
        if location[0] == "fallback" and len(location) > 3:  # Its tables are those of the first model.
            location = location[2:]
        return list(self._tables[self._table_of(location[:-1])[0]].model_fields)

    def _closest_key(self, location: Location) -> str | None:
        key = str(location[-1]).lower().replace("-", "_")
        return closest(key, self._keys_beside(location))

    def _suggest(self, location: Location, value: object) -> str:
        key, keys = str(location[-1]), self._keys_beside(location)
        holders = [name for name in keys if name.endswith("_env")]
        if holders and (SECRET_NAME.search(key) or key == "key" or f"{key}_env" in holders):
            return f"Secrets never stand in a file: export it, and name the variable in {holders[0]}."
        if "mcp" in key.lower() or _has_a_command(value):
            return MCP_POINTER
        if location[0] == "mcp" and key in ("type", "transport"):
            return "Remove it: a command means stdio, and a url means Streamable HTTP."
        if meant := self._closest_key(location):
            return f'Did you mean "{meant}"?'
        if homes := [header for header, model in self._tables.items() if key in model.model_fields]:
            return (
                f"It belongs {_either(f'in {home}' if home else 'above the first table' for home in homes)}."
            )
        return f"The settings here are {', '.join(keys)}."


def _on_variables(error: ErrorDetails, source: Source) -> str:
    if expansion := source.expansion:
        notes = [f" Its value comes from {' and '.join(expansion.values)}."] if expansion.values else []
        return "".join(
            notes + [f" {name} is not set, so its default was taken." for name in expansion.defaulted]
        )
    has_one = isinstance(error["input"], str) and "${" in error["input"]
    return f" {NO_VARIABLES_HERE}" if has_one and error["type"] != "extra_forbidden" else ""


def _has_a_command(value: object) -> bool:
    """Whether it is a server, or a table or list of servers, as other programs' settings have them."""
    inner = list(value.values()) if is_table(value) else value if is_list(value) else []
    return any(is_table(each) and "command" in each for each in (value, *inner))


def _word(error: ErrorDetails) -> str:
    if error["type"] == "literal_error":
        return error["msg"].replace("Input should", "must").replace("'", '"') + "."
    wording = _WORDING.get(error["type"])
    return wording.format(**error.get("ctx", {})) if wording else f"is wrong: {error['msg']}."


def _quoted(key: str | int) -> str:
    return str(key) if re.fullmatch(r"[\w-]{1,80}", str(key)) else json.dumps(str(key)[:80])


def _either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
