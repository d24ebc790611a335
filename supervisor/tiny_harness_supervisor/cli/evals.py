"""`tiny-harness eval`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter, validators

from tiny_harness.errors import ConfigError, HarnessError
from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target
from tiny_harness_supervisor.cli.terminal import one_line, print_json, printable

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tiny_harness.config.document import Table
    from tiny_harness.operations.record import Recorded
    from tiny_harness.replay.results import Replayed
    from tiny_harness.replay.suite import Loaded

evals = App(
    name="eval",
    help="""Turn stored tasks into cases, and play them against today's instructions and model.

```
tiny-harness eval record ID --config agents/ --to agents/cases
tiny-harness eval run agents/cases --repeat 5
```
""",
)


@evals.command(sort_key=0)
async def record(task_id: flags.TaskId, /, *, target: Target, to: Path) -> None:
    """Write one case for the task, and one for each of its sub-tasks.

    Parameters
    ----------
    to
        The folder for the cases. A case that is there already is left as it is.
    """
    import anyio.to_thread

    from tiny_harness.operations.record import record

    async with target.fleet() as fleet:
        recording = await record(fleet, task_id)
    for each in recording.cases:
        await anyio.to_thread.run_sync(_write, each, to)
    for note in recording.notes:
        print(one_line(note), file=sys.stderr)


@evals.command(sort_key=1)
async def run(
    place: Annotated[Path, Parameter(name="DIR", help="A folder of cases, or one case.")],
    /,
    *,
    repeat: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1000))] = 1,
    config: Path | None = None,
    model: flags.Model = None,
    model_url: flags.ModelUrl = None,
    as_json: flags.AsJson = False,
) -> int:
    """Play the cases with their recorded results, and exit 1 on any difference. No tool runs.

    Parameters
    ----------
    repeat
        Play each case this many times, for a pass rate.
    config
        The agents' file or folder, in place of those that the cases name.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from tiny_harness.replay.suite import play_all
    from tiny_harness.telemetry.redaction import redact

    cases = _load(place, config, flags.overrides(model=model, model_url=model_url))
    results: list[Replayed] = []

    def report(result: "Replayed") -> None:
        results.append(result)
        if not as_json:  # At once, so that Ctrl-C loses no case that has been paid for.
            print(redact(str(result)), flush=True)

    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        bar = progress.add_task("Replaying", total=len(cases) * repeat)
        await play_all(cases, repeat, lambda: progress.advance(bar), report)
    (_print_as_json if as_json else _print_totals)(results)
    return 0 if all(result.passed for result in results) else 1


def _write(recorded: "Recorded", folder: Path) -> None:
    from tiny_harness.cases.files import as_yaml

    path, source = folder / f"{recorded.name}.yaml", recorded.settings.source
    config = source and os.path.relpath(source.resolve(), folder.resolve())
    text = as_yaml(recorded.case.model_copy(update={"config": config}))
    try:
        if path.exists():  # Somebody may have edited it.
            print(printable(f"Left as it is: {path}"), file=sys.stderr)
            return
        for name, content in {**recorded.files, path.name: text.encode()}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise HarnessError(f"Cannot write to {folder}: {error.strerror}. Choose another --to.") from None
    print(printable(str(path)))


def _load(place: Path, config: Path | None, overrides: "Table") -> "list[Loaded]":
    """All mistakes are told together, before any model is paid for."""
    from tiny_harness.cases.files import case_paths, read_case
    from tiny_harness.replay.suite import Loaded, settings_of
    from tiny_harness_supervisor.plan import load_for_operator

    agents = {each.agent.id: each for each in load_for_operator(config, overrides)} if config else {}
    loaded, problems = list[Loaded](), list[str]()
    for path in case_paths(place):
        try:
            case = read_case(path)
            if config and case.agent not in agents:
                raise ConfigError(f"{path} is for {case.agent}, but {config} has only {', '.join(agents)}.")
            loaded.append(Loaded(path, case, agents.get(case.agent) or settings_of(path, case, overrides)))
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return loaded


def _print_totals(results: "Sequence[Replayed]") -> None:
    from tiny_harness.task.transcript import Usage
    from tiny_harness_supervisor.cli.task_views import spent

    passed, runs = sum(result.passed for result in results), sum(len(result.runs) for result in results)
    passes = sum(result.passes for result in results)
    rate = f", and {passes} of {runs} runs ({passes / runs:.0%})" if runs > len(results) else ""
    usage = sum((result.usage for result in results), Usage())
    print(f"\n{passed} of {len(results)} cases passed{rate}. Cost: {spent(usage)}.")


def _print_as_json(results: "Sequence[Replayed]") -> None:
    print_json(
        [
            {
                "case": result.path,
                "runs": len(result.runs),
                "pass_rate": result.pass_rate,
                "differences": result.differences,
                "usage": result.usage,
            }
            for result in results
        ]
    )
