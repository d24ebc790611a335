"""`tiny-harness tasks`. It goes to the stores and to Temporal, so it works while the service runs."""

from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

from tiny_harness.errors import ConfigError
from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target
from tiny_harness_supervisor.cli.terminal import print_json, printable

tasks = App(
    name="tasks",
    help="""Find, follow, cancel, retry, settle or purge the agents' tasks.

```
tiny-harness tasks list --config agents/ --outcome unknown --since 1d
tiny-harness tasks show ID --config agents/ --tree
tiny-harness tasks settle ID 2 --config agents/ --happened
```
""",
)

StateName = Literal[
    "submitted", "working", "input-required", "auth-required", "completed", "failed", "canceled", "rejected"
]


@tasks.command(name="list", sort_key=0)
async def list_(
    *,
    target: Target,
    user: str | None = None,
    state: StateName | None = None,
    outcome: Literal["unknown", "failed", "error", "denied"] | None = None,
    waiting: Literal["question", "approval", "time", "callback"] | None = None,
    since: str | None = None,
    older_than: str | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1_000_000))] = 50,
    as_json: flags.AsJson = False,
) -> None:
    """List the tasks of all participants, the last changed first.

    Parameters
    ----------
    user
        Only tasks that work for this user.
    state
        Only tasks in this state.
    outcome
        Only tasks in or below which a task failed, or a call ended so.
    waiting
        Only tasks that wait for this.
    since
        Only tasks that changed in this last stretch of time, such as 30m, 12h or 7d.
    older_than
        Only tasks that have not changed for this long.
    limit
        The most tasks to list.
    """
    from tiny_harness.operations.find import find_tasks
    from tiny_harness.store.search import Wanted
    from tiny_harness.task.states import State, state_value
    from tiny_harness_supervisor.cli.tables import print_task_table

    wanted = Wanted(
        None if user is None else flags.checked_id("--user", user),
        state and State(state_value(state)),
        outcome,
        waiting,
        flags.seconds("--since", since),
        flags.seconds("--older-than", older_than),
    )
    async with target.fleet() as fleet:
        page = await find_tasks(fleet, wanted, limit)
        is_wide = len(fleet.chosen) > 1 or wanted != Wanted(state=wanted.state)
        print_json(page.tasks) if as_json else print_task_table(page, is_wide=is_wide)
        fleet.require_all()


@tasks.command(sort_key=1)
async def show(
    task_id: flags.TaskId, /, *, target: Target, tree: bool = False, as_json: flags.AsJson = False
) -> None:
    """Show a task with its whole transcript and its audit entries.

    Parameters
    ----------
    tree
        Show its whole chain, from the top, with each sub-task under the call that made it.
    """
    from tiny_harness.operations.show import show_task
    from tiny_harness_supervisor.cli.task_views import print_task, print_tree

    async with target.fleet() as fleet:
        shown = await show_task(fleet, task_id, tree=tree)
    (print_json if as_json else print_tree if tree else print_task)(shown)


@tasks.command(sort_key=2)
async def cancel(task_id: flags.TaskId, /, *, target: Target, participant: flags.Operator = None) -> None:
    """Cancel a task and what it has delegated."""
    from tiny_harness.operations.changes import cancel_task

    async with target.fleet() as fleet:
        await cancel_task(await fleet.locate(task_id), flags.operator(participant))
    print(printable(f"Canceled {task_id}."))


@tasks.command(sort_key=3)
async def retry(
    task_id: flags.TaskId,
    /,
    *,
    target: Target,
    participant: flags.Operator = None,
    as_json: flags.AsJson = False,
) -> None:
    """Start a task that goes on from a failed one and repeats no finished call, and print its id."""
    from tiny_harness.operations.changes import retry_task

    async with target.fleet() as fleet:
        task = await retry_task(await fleet.locate(task_id), flags.operator(participant))
    print_json(task) if as_json else print(task.id)


@tasks.command(sort_key=4)
async def settle(
    task_id: flags.TaskId,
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
    from tiny_harness.operations.changes import settle_call

    if happened == did_not_happen:
        raise ConfigError("Give either --happened or --did-not-happen.")
    by = flags.operator(participant)
    async with target.fleet() as fleet:
        await settle_call(fleet, await fleet.locate(task_id), call, by, happened=happened, result=result)
    print(printable(f"Settled call {call} of {task_id}: it {'happened' if happened else 'did not happen'}."))


@tasks.command(sort_key=5)
async def purge(task_id: flags.TaskId, /, *, target: Target, participant: flags.Operator = None) -> None:
    """Delete a task and all of its content."""
    from tiny_harness.operations.changes import purge_task

    async with target.fleet() as fleet:
        await purge_task(await fleet.locate(task_id), flags.operator(participant))
    print(printable(f"Purged {task_id}."))
