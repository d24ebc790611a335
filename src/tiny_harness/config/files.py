"""Reads an agent's file, and the chain of files that it extends."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tiny_harness.config.document import Location, Table, is_table, value_at
from tiny_harness.config.layers import Layer, Layers
from tiny_harness.config.marks import Mark, rewrite
from tiny_harness.config.origin import read_text
from tiny_harness.config.problems import NO_VARIABLES_HERE, Explainer
from tiny_harness.config.syntax import explain_error, visible
from tiny_harness.config.variables import EXPANDING, Expansion, expand
from tiny_harness.errors import ConfigError

TOO_DEEP = "is nested too deeply to be a settings file."


@dataclass(frozen=True)
class SettingsFile:
    label: str
    path: Path
    written: Table

    def locate(self, path: str) -> str:
        return os.path.join(self.path.parent, os.path.expanduser(path))


def read_chain(path: str | os.PathLike[str]) -> list[SettingsFile]:
    """The file, then its base, then that one's base. Raises ConfigError."""
    chain = [_read(os.fspath(path))]
    while "extends" in chain[-1].written:
        label = _base_of(chain[-1])
        seen = [os.path.realpath(file.path) for file in chain]
        if (real := os.path.realpath(label)) in seen:
            first, *others = [file.label for file in chain[seen.index(real) :]]
            circle = ", which extends ".join([*others, first]) if others else "itself"
            raise ConfigError(f"{first} extends {circle}. That is a cycle: remove one extends.")
        chain.append(_read(label))
    return chain


def bases_among(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Those that another of them extends, each with the files that do."""
    given = {os.path.realpath(path): path for path in paths}
    bases: dict[Path, list[Path]] = {}
    for path in paths:
        with suppress(ConfigError):  # Loading it will say so.
            for file in read_chain(path)[1:]:
                if base := given.get(os.path.realpath(file.path)):
                    bases.setdefault(base, []).append(path)
    return bases


def as_layers(
    chain: Sequence[SettingsFile], model: type[BaseModel], variable: Callable[[str], str | None]
) -> Layers:
    """With variables expanded, and each base's paths starting at its own folder. Raises ConfigError."""
    layers = [_as_layer(file, model, variable, is_base=file is not chain[0]) for file in reversed(chain)]
    folders = _server_folders(chain)
    return Layers((*layers, *([Layer(chain[0].label, folders)] if folders else [])))


def _read(label: str) -> SettingsFile:
    path = Path(os.path.abspath(label))
    try:
        text = read_text(path)
    except ValueError as error:
        raise ConfigError(f"{label} {error}") from None
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = f"{label} is not valid TOML: {error}. {explain_error(text, str(error))}"
        raise ConfigError(problem.rstrip()) from None
    except RecursionError:
        raise ConfigError(f"{label} {TOO_DEEP}") from None
    return SettingsFile(label, path, written)


def _base_of(file: SettingsFile) -> str:
    base = file.written["extends"]
    if not (isinstance(base, str) and base) or re.search(r"[\x00-\x1f]", base):
        raise ConfigError(
            f'{file.label}: extends must be one path, such as "base.toml", with / between folders. '
            "A base may extend another."
        )
    named = os.path.join(os.path.dirname(file.label), os.path.expanduser(base))
    # Through a link to a folder, ".." is not the folder that holds the link.
    label, real = os.path.normpath(named), os.path.realpath(named)
    label = label if os.path.realpath(label) == real else real
    if not os.path.isfile(path := os.path.abspath(label)):
        hint = NO_VARIABLES_HERE if "${" in base else "Paths start at the settings file's folder."
        raise ConfigError(f"{file.label}: extends names {visible(path)}, which is not a file. {hint}")
    return label


def _as_layer(
    file: SettingsFile, model: type[BaseModel], variable: Callable[[str], str | None], *, is_base: bool
) -> Layer:
    expansions: dict[Location, Expansion] = {}
    problems: list[str] = []

    def change(text: str, mark: Mark, location: Location) -> str | None:
        if mark not in EXPANDING:
            return _anchored(file, text, mark) if is_base and text else text
        if "${" not in text:
            return text
        try:
            expansions[location] = expand(text, mark, variable)
        except ValueError as error:
            problems.append(f"{file.label}: {Explainer(model).place(location)} {error}")
            return text
        return expansions[location].text or None

    document = rewrite({key: value for key, value in file.written.items() if key != "extends"}, model, change)
    if problems:
        raise ConfigError(*problems)
    return Layer(file.label, document, expansions)


def _anchored(file: SettingsFile, text: str, mark: Mark) -> str:
    path = file.locate(text)
    is_module = mark is Mark.PATH_OR_MODULE and re.fullmatch(r"[\w.]+(?<!\.py):\w+", text)
    return text if is_module and not os.path.isdir(path) else path


def _server_folders(chain: Sequence[SettingsFile]) -> Table:
    """An MCP server's `args` may hold paths, so it starts in the folder of the file that wrote them."""
    writers: dict[str, dict[str, SettingsFile]] = {}
    for file in reversed(chain):
        for name in _keys(file.written.get("mcp")):
            own = dict.fromkeys(_keys(value_at(file.written, ("mcp", name))), file)
            writers[name] = {} if "url" in own else writers.get(name, {}) | own
    servers = {name: _launch(name, keys, chain[0].path.parent) for name, keys in writers.items()}
    return {"mcp": changes} if (changes := {name: keys for name, keys in servers.items() if keys}) else {}


def _launch(name: str, writers: Mapping[str, SettingsFile], usual_folder: Path) -> Table:
    if "command" not in writers or "cwd" in writers:
        return {}
    launcher = writers["command"]
    folder = writers.get("args", launcher).path.parent
    changes: dict[str, object] = {} if folder == usual_folder else {"cwd": folder}
    command = value_at(launcher.written, ("mcp", name, "command"))
    if isinstance(command, str) and "/" in command and folder != launcher.path.parent:
        changes["command"] = launcher.locate(command)
    return changes


def _keys(table: object) -> Iterable[str]:
    return table if is_table(table) else ()
