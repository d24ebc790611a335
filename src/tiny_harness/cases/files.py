"""Cases as YAML files."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from pydantic import JsonValue, ValidationError

from tiny_harness.cases.case import Case
from tiny_harness.config.spelling import closest
from tiny_harness.errors import ConfigError

MAX_BYTES = 16 * 1024 * 1024
MAX_VALUES = 200_000
FILES_SUFFIX = ".files"
_DATA_KEYS = ("arguments", "data", "claims", "optional")
_NUMBER = r"-?(0|[1-9][0-9]*)"
_SCALARS = {
    "null": "null|~|",
    "bool": "true|false|True|False",
    "int": _NUMBER,
    "float": rf"{_NUMBER}(\.[0-9]+)?([eE][-+]?[0-9]+)?",
}


class _Reader(yaml.BaseLoader):
    """It knows only JSON's numbers and truth values. So no, 007 and 2026-10-14 stay text."""


class _Writer(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=_style(text))


def _style(text: str) -> str | None:
    """Only double quotes keep the line breaks that YAML knows besides the line feed."""
    return '"' if re.search("[\x85\u2028\u2029]", text) else "|" if "\n" in text else None


_Writer.add_representer(str, _Writer.represent_text)
for _name, _pattern in _SCALARS.items():
    for _side in (_Reader, _Writer):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(rf"(?:{_pattern})\Z"), None)  # pyright: ignore[reportUnknownMemberType]


def as_yaml(case: Case) -> str:
    fields = case.model_dump(mode="json", exclude_defaults=True)
    return yaml.dump(fields, Dumper=_Writer, sort_keys=False, allow_unicode=True, width=100)


def read_case(path: Path) -> Case:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Shorten its results.")
        with path.open("rb") as file:
            top = _Reader(file).get_single_node()
        case = Case.model_validate(top and _value(top, iter(range(MAX_VALUES)), is_data=False))
        for each in case.files:
            if each.path is not None and not (path.parent / each.path).is_file():
                raise ConfigError(f"{path} names the file {each.path}, which is not there. Correct its path.")
        return case
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, ValidationError):
            raise ConfigError(*(f"{path}: {problem}" for problem in _problems(error))) from None
        cause = " ".join(str(error).replace(f'in "{path}", ', "at ").split())
        raise ConfigError(
            f"{path} is not valid YAML: {cause}. Save it as UTF-8, indent with spaces, and quote odd text."
        ) from None


def case_paths(place: Path) -> list[Path]:
    """A file, or the cases in a folder and below it."""
    found = (
        [place] if place.is_file() else sorted(p for p in place.rglob("*") if _is_case(p.relative_to(place)))
    )
    if not found:
        raise ConfigError(f"There are no cases in {place}. Make some with `tiny-harness eval record`.")
    return found


def _value(node: yaml.Node, room: Iterator[int], *, is_data: bool) -> JsonValue:
    """Outside data, everything is text as it was typed, and a key with no value is left out."""
    kind = str(node.tag).removeprefix("tag:yaml.org,2002:")
    if next(room, None) is None:  # Aliases can make a small file very large.
        raise _mistake(node, f"it is over the limit of {MAX_VALUES:,} values")
    if isinstance(node, yaml.SequenceNode) and kind == "seq":
        return [_value(item, room, is_data=is_data) for item in node.value]
    if isinstance(node, yaml.MappingNode) and kind == "map":
        fields: dict[str, JsonValue] = {}
        for key, item in node.value:
            if (name := _text(key)) in fields:
                raise _mistake(key, f"{name} is given twice")
            fields[name] = _value(item, room, is_data=is_data or name in _DATA_KEYS)
        return {name: value for name, value in fields.items() if is_data or value is not None}
    if kind not in ("str", *_SCALARS):
        raise _mistake(node, "tags are not supported")
    if kind == "null":
        return None
    if kind == "str" or not is_data:
        return _text(node)
    if isinstance(value := json.loads(_text(node).lower()), float) and not math.isfinite(value):
        raise _mistake(node, "this number is too large")
    return value


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _mistake(node, "this must be text")
    # JSON writes an emoji as two escapes, and PyYAML does not join them.
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")


def _mistake(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_case(path: Path) -> bool:
    is_hidden = any(part.startswith(".") or part.endswith(FILES_SUFFIX) for part in path.parts)
    return path.suffix.lower() in (".yaml", ".yml") and not is_hidden


def _problems(error: ValidationError) -> list[str]:
    keys = {key for part in Case.model_json_schema()["$defs"].values() for key in part.get("properties", ())}
    problems: list[str] = []
    for detail in error.errors()[:10]:
        place = " ".join(f"#{step + 1}" if isinstance(step, int) else step for step in detail["loc"])
        cause = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            meant = closest(str(detail["loc"][-1]), keys | Case.model_fields.keys())
            cause = "this is not a key here" + (f'. Did you mean "{meant}"?' if meant else "")
        elif detail["type"] == "string_type":
            cause = "this must be text, so put it in quotes"
        elif detail["type"] == "list_type":
            cause = "this must be a list, so begin each item with a hyphen"
        elif detail["type"] in ("model_type", "dict_type", "dataclass_type"):
            cause = "this must be lines of key: value"
        problems.append(f"{place or 'the case'}: {cause}".removesuffix(".") + "." * (cause[-1] != "?"))
    return problems
