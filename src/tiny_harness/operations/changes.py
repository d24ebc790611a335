"""Canceling, retrying and purging a task, and settling its call. Each is in the audit record."""

from collections.abc import Generator
from contextlib import contextmanager

from tiny_harness.agent.builtins import SLEEP
from tiny_harness.agent.tools.results import as_untrusted
from tiny_harness.errors import HarnessError
from tiny_harness.operations.chains import top_of, with_settlements
from tiny_harness.operations.find import ListedTask
from tiny_harness.operations.fleet import Fleet, Found, NoSuchTask, Operator
from tiny_harness.store.rows import UnknownTask
from tiny_harness.task.budget import Budget, Lineage
from tiny_harness.task.retries import successor
from tiny_harness.task.task import Task
from tiny_harness.task_service import TaskEnded, cancel
from tiny_harness.telemetry.trace_ids import begin_trace


class AlreadyEnded(HarnessError):
    pass


async def cancel_task(found: Found, by: Operator) -> None:
    def end(task: Task) -> None:
        cancel(task)
        task.new_changes.append(by.entry("canceled"))

    async with found.member.waking() as wake:
        try:
            with _unless_deleted():
                wake(await found.member.store.change(found.task.id, end))
        except TaskEnded:
            raise AlreadyEnded(f"The task {found.task.id} has already ended.") from None


async def retry_task(found: Found, by: Operator) -> ListedTask:
    """The new task. It has the budget of today's settings."""
    member, failed = found
    settings, transcript = member.settings, await member.store.conversations.transcript(failed.id)
    budget = Budget.granted(settings.budget, Lineage(failed.budget.ancestors))
    tells_time = SLEEP.name in settings.tools.builtin
    task = successor(failed, transcript, budget, begin_trace({}), tells_time=tells_time)
    async with member.waking() as wake:
        with _unless_deleted():
            wake(await member.store.retry(failed.id, task, by.entry("retried", task.id)))
    return ListedTask.of(task)


async def settle_call(
    fleet: Fleet, found: Found, call: str, by: Operator, *, happened: bool, result: str = ""
) -> None:
    """`call` is its number in the task, or the id that the model gave it."""

    def settle(task: Task) -> None:
        unknown = [each for _, each in sorted(task.calls.items()) if each.is_unknown]
        named = [each for each in task.calls.values() if call == str(each.number)]
        named = named or [each for each in unknown if call == each.tool_call.id]
        if len(named) != 1 or not named[0].is_unknown:
            choices = ", ".join(f"{each.number} ({each.tool})" for each in unknown)
            cure = f"Name one of these by its number: {choices}." if unknown else "This task has none."
            if task.unknown_calls and not unknown:
                cure += " A task below it has, unless that is deleted. `tasks show --tree` names it."
            raise HarnessError(f"Only a call whose outcome is unknown and unsettled can be settled. {cure}")
        if named[0].is_open:
            raise HarnessError(
                "The agent is still checking or canceling that call. Try again when it is done."
            )
        text = result and as_untrusted(result, found.member.settings.tools.max_result_bytes)
        named[0].settle(text, by.via, by.participant, happened=happened)

    with _unless_deleted():
        settled = Found(found.member, await found.member.store.change(found.task.id, settle))
    await with_settlements(fleet, await top_of(fleet, settled))


async def purge_task(found: Found, by: Operator) -> None:
    member, task = found
    if not task.state.terminal:
        raise HarnessError(f"The task {task.id} is {task.state}. Cancel it first.")
    if task.open_calls:
        raise HarnessError(
            f"The task {task.id} is still canceling or checking its calls. Try again when it has."
        )
    await member.store.deletion.purge(task.id, by.entry("purged"))


@contextmanager
def _unless_deleted() -> Generator[None]:
    try:
        yield
    except UnknownTask:
        raise NoSuchTask("The task has just been deleted.") from None
