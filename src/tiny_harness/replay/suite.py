"""Playing many cases, each against the agent that it names."""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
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
    if not os.path.isfile(file := path.parent / case.config):
        raise ConfigError(
            f"{path} names the config {file}, which is not there. Correct it, or give --config."
        )
    settings = Settings.load(file.resolve(), overrides=overrides, require_secrets=False)
    if settings.agent.id != case.agent:
        raise ConfigError(
            f"{path} is for {case.agent}, but its config is {settings.agent.id}'s. Correct one."
        )
    return settings


async def play_all(
    cases: Sequence[Loaded], repeat: int, on_run: Callable[[], None], on_case: Callable[[Replayed], None]
) -> None:
    """Every agent is opened first, so that a mistake in one costs nothing. Cases are reported in order."""
    runs: dict[Path, list[Run]] = {each.path: [] for each in cases}
    waiting = (each for each in cases for _ in range(repeat))
    agents: dict[Path | None, Agent] = {}

    async def work() -> None:
        for each in waiting:
            with acting_as(each.settings.agent.id):
                run = await play(agents[each.settings.source], each.case, each.path.parent)
            runs[each.path].append(run)
            on_run()
            while runs and len(runs[first := next(iter(runs))]) == repeat:
                on_case(Replayed(first, runs.pop(first)))

    async with AsyncExitStack() as stack:
        for source, settings in {each.settings.source: each.settings for each in cases}.items():
            with acting_as(settings.agent.id):
                agents[source] = await stack.enter_async_context(open_stand_in(settings))
        async with anyio.create_task_group() as group:
            for _ in range(RUNS_AT_ONCE):
                group.start_soon(work)
