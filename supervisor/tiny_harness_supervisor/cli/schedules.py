"""`tiny-harness schedules`."""

from typing import Annotated

from cyclopts import App, Parameter

from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target
from tiny_harness_supervisor.cli.terminal import print_json, printable

schedules = App(
    name="schedules",
    help="""List, run or delete an agent's schedules.

```
tiny-harness schedules list --config agents/
tiny-harness schedules run nightly --config ledger.toml
tiny-harness schedules delete --config ledger.toml
```
""",
)

ScheduleId = Annotated[str, Parameter(name="ID", help="The schedule's id.")]


@schedules.command(name="list", sort_key=0)
async def list_(*, target: Target, as_json: flags.AsJson = False) -> None:
    """List the schedules in the agents' files, each with its next and last run."""
    from tiny_harness.operations.schedules import list_schedules
    from tiny_harness_supervisor.cli.tables import print_schedule_table

    async with target.fleet() as fleet:
        rows = [row for member in fleet.chosen for row in await list_schedules(member)]
        print_json(rows) if as_json else print_schedule_table(rows)
        fleet.require_all()


@schedules.command(sort_key=1)
async def run(schedule_id: ScheduleId, /, *, target: Target, participant: flags.Operator = None) -> None:
    """Start a schedule's task now, unless its last one is unfinished, and print the task's id."""
    from tiny_harness.operations.schedules import run_schedule

    async with target.fleet() as fleet:
        print(await run_schedule(fleet, schedule_id, flags.operator(participant)))


@schedules.command(sort_key=2)
async def delete(*, target: Target, participant: flags.Operator = None) -> None:
    """Delete all the schedules of an agent that you have retired. Starting the agent makes them again."""
    from tiny_harness.durable.temporal import HEARTBEAT
    from tiny_harness.operations.schedules import delete_schedules

    settings = target.settings()
    deleted = await delete_schedules(settings, flags.operator(participant))
    if HEARTBEAT in deleted:
        print(f"Deleted the heartbeat schedule of {settings.agent.id}.")
    else:
        print(f"{settings.agent.id} has no heartbeat schedule.")
    for name in deleted:
        if name != HEARTBEAT:
            print(printable(f"Deleted the schedule {name.rpartition('/')[2]} of {settings.agent.id}."))
