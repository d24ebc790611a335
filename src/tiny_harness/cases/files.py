"""Cases as YAML files."""

import re
from collections.abc import Hashable
from pathlib import Path

import yaml
from pydantic import ValidationError

from tiny_harness.cases.case import Case
from tiny_harness.config.spelling import closest
from tiny_harness.errors import ConfigError

MAX_BYTES = 16 * 1024 * 1024
FILES_SUFFIX = ".files"
_NUMBER = r"-?(0|[1-9][0-9]*)"
_SCALARS = {
    "null": "null|~|",
    "bool": "true|false|True|False",
    "int": _NUMBER,
    "float": rf"{_NUMBER}(\.[0-9]+)?([eE][-+]?[0-9]+)?",
}


class _Reader(yaml.SafeLoader):
    """Only what is a number or a truth value in JSON is one here. So no, 007 and 2026-10-14 stay text."""

    yaml_implicit_resolvers = {}  # noqa: RUF012 (It replaces PyYAML's own table.)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen: set[str] = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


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
            return Case.model_validate(yaml.load(file, _Reader))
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
        elif detail["type"] == "model_type":
            cause = "this must be lines of key: value"
        problems.append(f"{place or 'the case'}: {cause}".removesuffix(".") + "." * (cause[-1] != "?"))
    return problems
