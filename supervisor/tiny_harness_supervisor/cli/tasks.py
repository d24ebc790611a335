"""The operator's commands. They go to the store and to Temporal, so they work while the service runs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter, validators

from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.terminal import printable

if TYPE_CHECKING:
    from tiny_harness.config import Settings

tasks = App(
    name="tasks",
    help="""List, show, cancel, settle or purge an agent's tasks.

```
tiny-harness tasks list --config ledger.toml --state failed
tiny-harness tasks show ID --config agents/ --agent ledger --json
tiny-harness tasks settle ID 2 --config ledger.toml --happened
```
""",
)
schedules = App(
    name="schedules",
    help="""List, run or delete an agent's schedules.

```
tiny-harness schedules list --config ledger.toml
tiny-harness schedules run nightly --config ledger.toml
tiny-harness schedules delete --config ledger.toml
```
""",
)

State = Literal["submitted", "working", "input-required", "auth-required", "completed", "failed", "canceled"]
AsJson = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
TaskId = Annotated[str, Parameter(name="ID", help="The task's id.")]
ScheduleId = Annotated[str, Parameter(name="ID", help="The schedule's id.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Target:
    config: Annotated[Path, Parameter(help="The agent's file, or a folder of agent files.")]
    agent: Annotated[str | None, Parameter(help="The agent's id, when --config is a folder.")] = None
    state_dir: flags.StateDir = None

    def settings(self) -> "Settings":
        return self._chosen(several=False)[0]

    def stored_agents(self) -> list["Settings"]:
        """Without --agent, all that have a store. If none has, the command says so when it opens one."""
        chosen = self._chosen(several=True)
        return [each for each in chosen if each.store.url_env or each.sqlite_path.exists()] or chosen[:1]

    def _chosen(self, *, several: bool) -> list["Settings"]:
        from tiny_harness.config import Settings
        from tiny_harness.telemetry.redaction import add_secrets
        from tiny_harness_supervisor.plan import load_for_operator

        overrides = flags.overrides(self.state_dir)
        if self.config.is_dir():
            agents = load_for_operator(self.config, overrides)
        else:
            agents = [Settings.load(self.config, overrides=overrides, require_secrets=False)]
        chosen = [settings for settings in agents if self.agent in (None, settings.agent.id)]
        if not chosen or (len(chosen) > 1 and not several):
            ids = ", ".join(settings.agent.id for settings in agents)
            raise ConfigError(f"Say which agent of {self.config} with --agent. It has: {ids}.")
        add_secrets(secret for settings in chosen for secret in settings.secrets())
        return chosen


@tasks.command(name="list", sort_key=0)
async def list_(
    *,
    target: Target,
    state: State | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1_000_000))] = 50,
    as_json: AsJson = False,
) -> None:
    """List the tasks of all participants, the latest first.

    Parameters
    ----------
    state
        Only tasks in this state.
    limit
        The most tasks to list.
    """
    from tiny_harness.operations import list_tasks
    from tiny_harness_supervisor.cli.task_views import print_task_table

    wanted = state and state.upper().replace("-", "_")
    rows = await list_tasks(target.settings(), state=wanted, limit=limit)
    _print_json(rows) if as_json else print_task_table(rows)


@tasks.command(sort_key=1)
async def show(task_id: TaskId, /, *, target: Target, as_json: AsJson = False) -> None:
    """Show a task with its whole transcript and its audit entries."""
    from tiny_harness.operations import show_task
    from tiny_harness_supervisor.cli.task_views import print_task

    shown = await show_task(target.settings(), task_id)
    _print_json(shown) if as_json else print_task(shown)


@tasks.command(sort_key=2)
async def cancel(task_id: TaskId, /, *, target: Target) -> None:
    """Cancel a task and what it has delegated."""
    from tiny_harness.operations import cancel_task

    await cancel_task(target.settings(), task_id)
    print(printable(f"Canceled {task_id}."))


@tasks.command(sort_key=3)
async def settle(
    task_id: TaskId,
    call: Annotated[str, Parameter(name="CALL", help="The call's number, from `tasks show`.")],
    /,
    *,
    target: Target,
    happened: Annotated[bool, Parameter(negative="")] = False,
    did_not_happen: Annotated[bool, Parameter(negative="")] = False,
    result: Annotated[str, Parameter(allow_leading_hyphen=True, show_default=False)] = "",
    participant: flags.Operator = None,
) -> None:
    """Record what became of a call whose outcome is unknown. It cannot be undone.

    Parameters
    ----------
    happened
        The call took effect.
    did_not_happen
        It did not, and never will. The model may make it again.
    result
        What the model is to be told besides, such as the payment's number.
    """
    from tiny_harness.operations import settle_call
    from tiny_harness.task.people import Participant

    if happened == did_not_happen:
        raise ConfigError("Give either --happened or --did-not-happen.")
    by = Participant(flags.operator(participant))
    await settle_call(target.settings(), task_id, call, by, happened=happened, result=result)
    print(printable(f"Settled call {call} of {task_id}: it {'happened' if happened else 'did not happen'}."))


@tasks.command(sort_key=4)
async def purge(task_id: TaskId, /, *, target: Target) -> None:
    """Delete a task and all of its content."""
    from tiny_harness.operations import purge_task

    await purge_task(target.settings(), task_id)
    print(printable(f"Purged {task_id}."))


@schedules.command(name="list", sort_key=0)
async def list_schedules(*, target: Target, as_json: AsJson = False) -> None:
    """List the schedules in the agent's file, each with its next and last run."""
    from tiny_harness import operations
    from tiny_harness_supervisor.cli.task_views import print_schedule_table

    rows = await operations.list_schedules(target.settings())
    _print_json(rows) if as_json else print_schedule_table(rows)


@schedules.command(sort_key=1)
async def run(schedule_id: ScheduleId, /, *, target: Target) -> None:
    """Start a schedule's task now, unless its last one is unfinished, and print the task's id."""
    from tiny_harness.operations import run_schedule

    print(await run_schedule(target.settings(), schedule_id))


@schedules.command(sort_key=2)
async def delete(*, target: Target) -> None:
    """Delete all the schedules of an agent that you have retired. Starting the agent makes them again."""
    from tiny_harness.durable.temporal import HEARTBEAT
    from tiny_harness.operations import delete_schedule

    settings = target.settings()
    deleted = await delete_schedule(settings)
    if HEARTBEAT in deleted:
        print(f"Deleted the heartbeat schedule of {settings.agent.id}.")
    else:
        print(f"{settings.agent.id} has no heartbeat schedule.")
    for name in deleted:
        if name != HEARTBEAT:
            print(printable(f"Deleted the schedule {name.rpartition('/')[2]} of {settings.agent.id}."))


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2))  # Escapes all but ASCII, so no control character gets through.
