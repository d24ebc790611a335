"""Loads every file, fills in what they share, and refuses clashes, all before anything starts."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote, urlsplit

from tiny_harness.config import Settings
from tiny_harness.config.addresses import local_url
from tiny_harness.config.certificates import certificate_problems
from tiny_harness.config.document import Table, is_table, override, value_at
from tiny_harness.config.files import bases_among, read_chain
from tiny_harness.config.variables import unset_in
from tiny_harness.errors import ConfigError
from tiny_harness.registry import clash
from tiny_harness.telemetry.redaction import add_secrets

if TYPE_CHECKING:
    from tiny_harness.web.identity import Resolver

# The settings that belong to the process, of which there is one, rather than to each agent.
_SHARED = (
    ("state_dir",),
    ("server", "bind"),
    *(("temporal", key) for key in ("mode", "address", "api_key_env", "embedded")),
    *(("temporal", key) for key in ("tls", "tls_ca", "tls_cert", "tls_key")),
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
    files = _agent_files(paths)
    for path in files:
        try:
            agents.append(Settings.load(path, overrides=overrides, require_secrets=require_secrets))
        except ConfigError as error:
            problems += error.problems
            with suppress(ConfigError):  # A file that only lacks a secret can still be checked for clashes.
                agents.append(Settings.load(path, overrides=overrides, require_secrets=False))
    # Before the checks, as a problem may quote a URL. A start and a reload rely on this too.
    add_secrets(secret for settings in agents for secret in settings.secrets())
    if base_url:
        agents = [_under(base_url, settings) for settings in agents]
    if len(agents) == len(files):  # A file that did not load may be the sibling that seems to be missing.
        problems += _missing_siblings(agents)
    if disagreements := list(_disagreements(agents)):
        problems += disagreements
    else:
        agents = _share(agents)
        if require_secrets and not problems:  # One file may have the address, and another the certificates.
            problems += certificate_problems(agents[0])
    if problems := [*problems, *_clashes(agents)]:
        raise ConfigError(*dict.fromkeys(problems))  # A base's mistake is found once for each agent.
    return agents


def load_for_operator(place: Path, overrides: Table) -> list[Settings]:
    """The agents may be mounted, or have siblings elsewhere, so they need not make up one process."""
    agents = [
        Settings.load(path, overrides=overrides, require_secrets=False) for path in _agent_files([place])
    ]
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


def _agent_files(paths: Iterable[str | Path]) -> list[Path]:
    files = toml_files(paths)
    bases = bases_among(files)
    for base, children in bases.items():
        if (own := _written_id(base)) and own not in map(_written_id, children):
            print(
                f'Skipping the agent "{own}" of {base}, as {children[0]} extends that file.', file=sys.stderr
            )
    return [file for file in files if file not in bases]


def _written_id(path: Path) -> object:
    return next(filter(None, (value_at(file.written, ("agent", "id")) for file in read_chain(path))), None)


def toml_files(paths: Iterable[str | Path]) -> list[Path]:
    given = [Path(path) for path in paths]
    files: dict[str, Path] = {}
    for path in given:
        for file in sorted(path.glob("[!.]*.toml")) if path.is_dir() else [path]:
            if file.name != "pyproject.toml":
                files.setdefault(os.path.realpath(file), file)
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
            if unset_in(value):
                continue
            other, expected = first.setdefault(key, (settings, value))
            if value != expected:
                yield (
                    f"{other.label_of(*key)} and {settings.label_of(*key)} disagree on {key_name(key)}: "
                    f'"{expected}" and "{value}". '
                    "The process has only one, so set it in one file or make them equal."
                )


def _share(agents: Sequence[Settings]) -> list[Settings]:
    """Each gets only what it lacks, so that a message still names the file that has a key."""
    shared = {key: value for settings in agents for key, value in shared_settings(settings).items()}
    filled: list[Settings] = []
    for settings in agents:
        own = shared_settings(settings)
        lacking = (_nested(key, value) for key, value in shared.items() if own.get(key) != value)
        filled.append(settings.replace(reduce(override, lacking, dict[str, object]())))
    return filled


def _nested(key: Key, value: object) -> Table:
    return {key[0]: _nested(key[1:], value) if key[1:] else value}


def _missing_siblings(agents: Sequence[Settings]) -> Iterator[str]:
    ids = [settings.agent.id for settings in agents]
    for settings in agents:
        for index, peer in enumerate(settings.agents):
            if not peer.url and peer.id not in ids:
                close = get_close_matches(peer.id, ids, n=1)
                cure = f'Did you mean "{close[0]}"?' if close else "Add its url, or supervise its file too."
                label = settings.label_of("agents", index, "id")
                yield f'{label}: [[agents]] "{peer.id}" has no url, and no file has that id. {cure}'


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
            label = settings.label_of("server", "base_url")
            yield f"{label}: the service itself uses {path}. Change the path in [server] base_url."
