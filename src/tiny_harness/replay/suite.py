"""Playing many cases, each against the agent that it names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

from tiny_harness.agent.agent import Agent
from tiny_harness.cases.case import Case
from tiny_harness.config import Settings
from tiny_harness.config.document import Table
from tiny_harness.errors import ConfigError
from tiny_harness.replay.results import Replayed
from tiny_harness.replay.run import Run, play
from tiny_harness.replay.stand_in import open_stand_in
from tiny_harness.telemetry.context import acting_as

RUNS_AT_ONCE = 4


@dataclass(frozen=True)
class Loaded:
    path: Path
    case: Case
    settings: Settings


def settings_of(path: Path, case: Case, overrides: Table | None = None) -> Settings:
    if case.config is None:
        raise ConfigError(f"{path} names no config. Add the path of the agent's file, or give --config.")
    if not (file := path.parent / case.config).is_file():
        raise ConfigError(
            f"{path} names the config {file}, which is not there. Correct it, or give --config."
        )
    return Settings.load(file.resolve(), overrides=overrides, require_secrets=False)


async def play_all(cases: Sequence[Loaded], repeat: int, on_run: Callable[[], None]) -> list[Replayed]:
    """In the order of the cases. One agent is open at a time."""
    runs: dict[Path, list[Run]] = {each.path: [] for each in cases}

    async def work(agent: Agent, waiting: Iterator[Loaded]) -> None:
        for each in waiting:
            runs[each.path].append(await play(agent, each.case, each.path.parent))
            on_run()

    for source, settings in {each.settings.source: each.settings for each in cases}.items():
        waiting = (each for each in cases if each.settings.source == source for _ in range(repeat))
        with acting_as(settings.agent.id):
            async with open_stand_in(settings) as agent, anyio.create_task_group() as group:
                for _ in range(RUNS_AT_ONCE):
                    group.start_soon(work, agent, waiting)
    return [Replayed(path, done) for path, done in runs.items()]
