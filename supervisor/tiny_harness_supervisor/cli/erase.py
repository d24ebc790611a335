"""`tiny-harness erase`."""

from typing import TYPE_CHECKING

from tiny_harness_supervisor.cli import flags
from tiny_harness_supervisor.cli.target import Target
from tiny_harness_supervisor.cli.terminal import one_line, print_json

if TYPE_CHECKING:
    from tiny_harness.operations.erase import Erasure
    from tiny_harness.operations.holdings import Leftover


async def erase(
    *,
    target: Target,
    user: str,
    task: tuple[str, ...] = (),
    yes: bool = False,
    participant: flags.Operator = None,
    as_json: flags.AsJson = False,
) -> int:
    """Erase a user's tasks, files and counters at every agent, and take them out of the audit record.

    ```
    tiny-harness erase --config agents/ --user alice --yes
    ```

    Parameters
    ----------
    user
        The user's id.
    task
        A sub-task that an erasure at another service has named as out of reach. It may be repeated.
    yes
        Do it. Without this, it only says what it would erase.
    """
    from tiny_harness.operations.erase import erase_user, plan_erasure
    from tiny_harness.operations.holdings import Subject

    user, by = flags.checked_id("--user", user), flags.operator(participant)
    async with target.fleet() as fleet:
        subject = await Subject.of(fleet, user, task)
        erasure = await (erase_user(fleet, subject, by) if yes else plan_erasure(fleet, subject))
    print_json(erasure) if as_json else _print(erasure, user, is_done=yes)
    return 0 if erasure.erased else 1 if yes else 2


def _print(erasure: "Erasure", user: str, *, is_done: bool) -> None:
    total = sum(erasure.tasks.values())
    places = ", ".join(f"{count} at {agent}" for agent, count in erasure.tasks.items())
    lines = [
        f"{'Erased' if is_done else 'This would erase'} {total} task{'s' * (total != 1)} of {user}"
        + (f": {places}." if places else ".")
    ]
    if erasure.unfinished:
        lines.append(f"Unfinished, and {'so' if is_done else 'to be'} canceled: {erasure.unfinished}.")
    lines += [
        f"Outcome unknown: {call.tool} at {call.agent}, with the idempotency key {call.key}."
        for call in erasure.unknown_calls
    ]
    lines += [f"Out of reach: {_described(each)}" for each in erasure.out_of_reach]
    lines += [f"Not erased: {_described(each)}" for each in erasure.kept]
    if not erasure.erased:
        lines.append("Run this again to finish." if is_done else "Nothing was changed. Add --yes to erase.")
    print("\n".join(map(one_line, lines)))


def _described(leftover: "Leftover") -> str:
    task = f"the task {leftover.task_id} at " if leftover.task_id else ""
    return f"{task}{leftover.agent}. {leftover.reason}"
