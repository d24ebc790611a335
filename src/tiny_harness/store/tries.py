"""What the earlier tries at a request have done, for a task that was retried or works under one."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, select

from tiny_harness.store.database import Database
from tiny_harness.store.tables import calls, tasks
from tiny_harness.task.calls import Call
from tiny_harness.task.retries import CannotRetry
from tiny_harness.task.states import State
from tiny_harness.task.task import Task


@dataclass(frozen=True)
class CallsSince:
    by_task: dict[str, list[Call]]
    """Of all the conversation's tasks from the first try on, the oldest first."""
    is_whole: bool
    """Off if a try has been deleted, so that nobody knows what it did."""


class Tries:
    def __init__(self, database: Database) -> None:
        self._read = database.read

    async def calls_since(self, task: Task) -> CallsSince:
        def read(connection: Connection) -> CallsSince:
            query = select(tasks.c.task).where(*in_conversation(task)).order_by(tasks.c.created_at)
            ids = connection.scalars(query).all()
            first = next((index for index, each in enumerate(ids) if each in task.earlier_tries), len(ids))
            ours = select(calls.c.body).filter_by(agent=task.agent).order_by(calls.c.number)
            by_task = {
                each: [*map(Call.model_validate_json, connection.scalars(ours.filter_by(task=each)))]
                for each in ids[first:]
            }
            return CallsSince(by_task, is_whole=by_task.keys() >= set(task.earlier_tries))

        return await self._read(read)


def take_turn(connection: Connection, task: Task) -> None:
    """Make a retry the newest task of its conversation. A task that still runs might make the same call."""
    in_context = select(tasks.c.task).filter_by(
        agent=task.agent, reporter=task.reporter, context=task.context_id
    )
    unfinished = tasks.c.state.in_([state.value for state in State if not state.terminal])
    if other := connection.scalar(in_context.where(unfinished).limit(1)):
        raise CannotRetry(
            f"The task {other}, of the same conversation, has not ended. Wait for it, or cancel it."
        )
    newest = select(tasks.c.body).where(*in_conversation(task)).order_by(tasks.c.created_at.desc())
    task.conversation = Task.model_validate_json(
        connection.execute(newest.limit(1)).scalar_one()
    ).conversation


def in_conversation(task: Task) -> tuple[ColumnElement[bool], ...]:
    return (
        tasks.c.agent == task.agent,
        tasks.c.reporter == task.reporter,
        tasks.c.context == task.context_id,
        tasks.c.conversation == task.conversation.key,
    )
