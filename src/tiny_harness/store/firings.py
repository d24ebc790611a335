"""Finding a schedule's tasks. They share a context, in which a caller may also open tasks of its own."""

from sqlalchemy import Connection, Select, select

from tiny_harness.store.tables import UNFINISHED, tasks
from tiny_harness.task.task import Task

_BATCH = 8


def last_task(connection: Connection, agent: str, reporter: str, context_id: str) -> Task | None:
    """The one that is unfinished, even if the schedule had another participant then. Else the newest.

    It comes without its calls and its counters.
    """
    in_context = select(tasks.c.body).filter_by(agent=agent, context=context_id)
    unfinished = in_context.where(tasks.c.state.in_(UNFINISHED))
    newest = in_context.filter_by(reporter=reporter).order_by(tasks.c.created_at.desc())
    return _first_scheduled(connection, unfinished) or _first_scheduled(connection, newest)


def in_the_way(connection: Connection, new: Task, due_at: float) -> str | None:
    """The id of the schedule's last task, unless that had ended by the time that the new one was due.

    So of the firings that an outage held up, only the first to arrive makes a task.
    """
    last = last_task(connection, new.agent, new.reporter, new.context_id)
    return last.id if last and not (last.state.terminal and last.status.at <= due_at) else None


def _first_scheduled(connection: Connection, query: Select[str]) -> Task | None:
    with connection.scalars(query.execution_options(yield_per=_BATCH)) as bodies:
        return next((task for task in map(Task.model_validate_json, bodies) if task.due_at is not None), None)
