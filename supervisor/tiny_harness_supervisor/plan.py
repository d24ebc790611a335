"""Loads every file, fills in what they share, and refuses clashes, all before anything starts."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote, urlsplit

from tiny_harness.config import Settings
from tiny_harness.config.addresses import local_url
from tiny_harness.config.document import Table, is_table, override
from tiny_harness.errors import ConfigError
from tiny_harness.registry import clash

if TYPE_CHECKING:
    from tiny_harness.web.identity import Resolver

# The settings that belong to the process, of which there is one, rather than to each agent.
_SHARED = (
    ("state_dir",),
    ("server", "bind"),
    *(("temporal", key) for key in ("mode", "address", "tls", "api_key_env", "embedded")),
    ("o11y",),
)
_OWN_ROUTES = ("/health", "/metrics", "/ui")

Key = tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """What the command line asked for. Its files are loaded at the start and again at each reload."""

    paths: Sequence[Path]
    overrides: Table = field(default_factory=dict[str, object])
    base_url: str | None = None
    at_root: bool = False
    worker: bool = True
    ui: bool = False
    participant: "Resolver | None" = None
    log_format: Literal["json", "text"] | None = None

    def load(self) -> list[Settings]:
        base_url = None if self.at_root else self.base_url
        return load_files(self.paths, self.overrides, base_url=base_url)

    def place(self, agents: Sequence[Settings], bind: str) -> list[Settings]:
        """Give each agent its public URL, and its siblings' URLs at the address that we really listen at."""
        here = local_url(bind)
        paths = {settings.agent.id: "" if self.at_root else _path(settings) for settings in agents}
        headers = {settings.agent.id: settings.server.participant_header for settings in agents}
        placed: list[Settings] = []
        for settings in agents:
            url = (self.at_root and self.base_url) or settings.server.base_url or here
            server = {"bind": bind, "base_url": url if urlsplit(url).path else url + paths[settings.agent.id]}
            siblings = [
                {
                    "id": peer.id,
                    "url": here + paths[peer.id],
                    "share_user": peer.share_user is not False,
                    "headers": {headers[peer.id]: settings.agent.id} | peer.headers,
                }
                for peer in settings.agents
                if not peer.url
            ]
            placed.append(settings.replace({"server": server, "agents": siblings}))
        return placed


def load_files(
    paths: Iterable[str | Path],
    overrides: Table | None = None,
    *,
    base_url: str | None = None,
    require_secrets: bool = True,
) -> list[Settings]:
    """One agent for each file, in order; a folder stands for its files. ConfigError lists every problem."""
    agents: list[Settings] = []
    problems: list[str] = []
    files = _files(paths)
    for path in files:
        try:
            agents.append(Settings.load(path, overrides=overrides, require_secrets=require_secrets))
        except ConfigError as error:
            problems += error.problems
            with suppress(ConfigError):  # A file that only lacks a secret can still be checked for clashes.
                agents.append(Settings.load(path, overrides=overrides, require_secrets=False))
    if base_url:
        agents = [_under(base_url, settings) for settings in agents]
    if len(agents) == len(files):  # A file that did not load may be the sibling that seems to be missing.
        problems += _missing_siblings(agents)
    if disagreements := list(_disagreements(agents)):
        problems += disagreements
    else:
        agents = _share(agents)
    if problems := [*problems, *_clashes(agents)]:
        raise ConfigError(*problems)
    return agents


def load_for_operator(place: Path, overrides: Table) -> list[Settings]:
    """The agents may be mounted, or have siblings elsewhere, so they need not make up one process."""
    agents = [Settings.load(path, overrides=overrides, require_secrets=False) for path in _files([place])]
    if problems := [problem for pair in combinations(agents, 2) if (problem := clash(*pair))]:
        raise ConfigError(*problems)
    return agents if any(_disagreements(agents)) else _share(agents)


def shared_settings(settings: Settings) -> dict[Key, object]:
    """The settings of the process that this agent's file sets."""
    leaves = _leaves(settings.model_dump(exclude_unset=True))
    return {key: value for key, value in leaves if any(key[: len(shared)] == shared for shared in _SHARED)}


def key_name(key: Key) -> str:
    *tables, name = key
    return f"[{'.'.join(tables)}] {name}" if tables else name


def _files(paths: Iterable[str | Path]) -> list[Path]:
    given = [Path(path) for path in paths]
    files: dict[Path, Path] = {}
    for path in given:
        for file in sorted(path.glob("[!.]*.toml")) if path.is_dir() else [path]:
            if file.name != "pyproject.toml":
                files.setdefault(file.resolve(), file)
            else:
                print(f"Skipping {file}, which describes a Python project.", file=sys.stderr)
    if not files:
        where = f" in {', '.join(map(str, given))}" if given else " given"
        raise ConfigError(f"No agent files{where}. Name TOML files, or make some with `tiny-harness init`.")
    return list(files.values())


def _path(settings: Settings) -> str:
    return urlsplit(settings.base_url).path or f"/agents/{settings.agent.id}"


def _under(base_url: str, settings: Settings) -> Settings:
    """An agent whose own base URL has a path has said exactly where it is, and stays there."""
    if urlsplit(settings.base_url).path:
        return settings
    return settings.replace({"server": {"base_url": base_url + _path(settings)}})


def _leaves(table: Table, above: Key = ()) -> Iterator[tuple[Key, object]]:
    for name, value in table.items():
        yield from _leaves(value, (*above, name)) if is_table(value) else [((*above, name), value)]


def _disagreements(agents: Sequence[Settings]) -> Iterator[str]:
    first: dict[Key, tuple[Settings, object]] = {}
    for settings in agents:
        for key, value in shared_settings(settings).items():
            other, expected = first.setdefault(key, (settings, value))
            if value != expected:
                yield (
                    f'{other.label} and {settings.label} disagree on {key_name(key)}: "{expected}" and '
                    f'"{value}". The process has only one, so set it in one file or make them equal.'
                )


def _share(agents: Sequence[Settings]) -> list[Settings]:
    shared: Table = {}
    for settings in agents:
        for (section, *names), value in shared_settings(settings).items():
            for name in reversed(names):
                value = {name: value}
            shared = override(shared, {section: value})
    return [settings.replace(shared) for settings in agents]


def _missing_siblings(agents: Sequence[Settings]) -> Iterator[str]:
    ids = [settings.agent.id for settings in agents]
    for settings in agents:
        for peer in settings.agents:
            if not peer.url and peer.id not in ids:
                close = get_close_matches(peer.id, ids, n=1)
                cure = f'Did you mean "{close[0]}"?' if close else "Add its url, or supervise its file too."
                yield f'{settings.label}: [[agents]] "{peer.id}" has no url, and no file has that id. {cure}'


def _clashes(agents: Sequence[Settings]) -> Iterator[str]:
    for one, other in combinations(agents, 2):
        if problem := clash(one, other):
            yield problem
        outer, inner = sorted((unquote(_path(one)), unquote(_path(other))))
        if one.agent.id != other.agent.id and f"{inner}/".startswith(f"{outer}/"):  # A path follows its id.
            yield (
                f"{one.label} and {other.label} both would be served under {outer}. "
                "Give each its own path in [server] base_url."
            )
    for settings in agents:
        path = unquote(_path(settings))
        if path == "/agents" or any(f"{path}/".startswith(f"{own}/") for own in _OWN_ROUTES):
            yield f"{settings.label}: the service itself uses {path}. Change the path in [server] base_url."
