"""What the earlier tries at a request have done, for a task that was retried or works under one."""

from sqlalchemy import ColumnElement, Connection, or_, select

from tiny_harness.store.database import Database
from tiny_harness.store.tables import ENDED, UNFINISHED, calls, micros, tasks
from tiny_harness.task.calls import Call
from tiny_harness.task.retries import CannotRetry
from tiny_harness.task.task import Task


class Tries:
    def __init__(self, database: Database) -> None:
        self._read = database.read

    async def earlier(self, task: Task) -> dict[str, list[Call]]:
        """The calls of each earlier try that is still stored, the oldest first."""

        def read(connection: Connection) -> dict[str, list[Call]]:
            stored = select(tasks.c.task).where(*in_conversation(task), tasks.c.task.in_(task.earlier_tries))
            ours = select(calls.c.body).filter_by(agent=task.agent).order_by(calls.c.number)
            return {
                each: [*map(Call.model_validate_json, connection.scalars(ours.filter_by(task=each)))]
                for each in connection.scalars(stored.order_by(tasks.c.created_at)).all()
            }

        return await self._read(read)

    async def others(self, task: Task, since: float, fingerprint: str) -> list[tuple[str, Call]]:
        """The calls that may be that one, of the user's other tasks that were at work since then.

        The user may have asked again in a new conversation, and a retry may take another way to the tool.
        """
        is_known = task.user and not (task.budget.ancestors and task.user_id == task.reporter)
        whose = (
            (tasks.c.agent == task.agent, tasks.c.user_id == task.user_id)
            if is_known
            else in_conversation(task)
        )
        query = (
            select(calls.c.task, calls.c.body)
            .join(tasks, (tasks.c.agent == calls.c.agent) & (tasks.c.task == calls.c.task))
            .where(*whose, tasks.c.task.not_in(task.earlier_tries))
            .where(or_(*(calls.c.body.contains(text) for text in (fingerprint, '"edited":{', '"reused":"'))))
        )
        halves = [
            query.where(tasks.c.state.in_(UNFINISHED)),
            query.where(tasks.c.state.in_(ENDED), tasks.c.status_at >= micros(since)),
        ]
        rows = await self._read(
            lambda connection: [row for half in halves for row in connection.execute(half)]
        )
        return [(task_id, Call.model_validate_json(body)) for task_id, body in rows]


def take_turn(connection: Connection, task: Task) -> None:
    """Make a retry the newest task of its conversation. A task that still runs might make the same call."""
    in_context = select(tasks.c.task).filter_by(
        agent=task.agent, reporter=task.reporter, context=task.context_id
    )
    if other := connection.scalar(in_context.where(tasks.c.state.in_(UNFINISHED)).limit(1)):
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
