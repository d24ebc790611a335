"""One participant's conversations, as a chat lists and follows them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel
from sqlalchemy import Connection, func, select

from tiny_harness.store.database import Database
from tiny_harness.store.tables import UNFINISHED, tasks
from tiny_harness.task.task import ANONYMOUS, Task

MAX_SEARCHED = 5000
"""Of a participant's tasks, the last changed first."""
_ROWS_AT_ONCE = 50


@dataclass(frozen=True)
class Chat:
    context_id: str
    title: str
    turns: int
    current: Task
    """Its newest unfinished task, or else its newest. It has no calls."""


class Head(NamedTuple):
    task_id: str
    version: int
    is_busy: bool


class _Goal(BaseModel):
    goal: str = ""


class Chats:
    def __init__(self, database: Database, agent: str) -> None:
        self._read, self._agent = database.read, agent

    async def listing(self, reporter: str, limit: int, search: str = "") -> list[Chat]:
        """The one with the newest turn first. With `search`, those with a turn whose goal has its words."""
        theirs = {"agent": self._agent, "reporter": reporter}
        bodies = select(tasks.c.body).filter_by(**theirs)
        oldest_first = bodies.order_by(tasks.c.created_at).limit(1)
        newest_first = bodies.order_by(tasks.c.created_at.desc()).limit(1)
        unfinished = select(tasks.c.context, tasks.c.task).filter_by(**theirs)
        unfinished = unfinished.where(tasks.c.state.in_(UNFINISHED))

        def listing(db: Connection) -> list[Chat]:
            contexts = select(tasks.c.context, func.count()).filter_by(**theirs).group_by(tasks.c.context)
            if search.strip():
                contexts = contexts.where(tasks.c.context.in_(self._matching(db, reporter, search)))
            page = db.execute(contexts.order_by(func.max(tasks.c.created_at).desc()).limit(limit)).all()
            open_in = {row.context: row.task for row in db.execute(unfinished.order_by(tasks.c.created_at))}
            chats: list[Chat] = []
            for context, turns in page:
                first = db.scalar(oldest_first.filter_by(context=context))
                last = newest_first.filter_by(context=context)
                last = bodies.filter_by(task=open_in[context]) if context in open_in else last
                if first and (current := first if turns == 1 else db.scalar(last)):
                    title = _Goal.model_validate_json(first).goal
                    chats.append(Chat(context, title, turns, Task.model_validate_json(current)))
            return chats

        return await self._read(listing)

    async def heads(self, reporter: str, context_id: str, limit: int, own: Collection[str]) -> list[Head]:
        """Of the conversation's newest tasks, the newest first.

        Anonymous callers cannot be told apart, so they get only those whose ids they have, in `own`.
        """
        query = select(tasks.c.task, tasks.c.version, tasks.c.busy)
        query = query.filter_by(agent=self._agent, reporter=reporter, context=context_id)
        if reporter == ANONYMOUS:
            query = query.where(tasks.c.task.in_(own))
        query = query.order_by(tasks.c.created_at.desc()).limit(limit)
        return await self._read(lambda db: [Head(*row) for row in db.execute(query)])

    def _matching(self, db: Connection, reporter: str, search: str) -> set[str]:
        """In Python, as SQLite knows the case of ASCII letters only."""
        words = search.casefold().split()
        query = select(tasks.c.context, tasks.c.body).filter_by(agent=self._agent, reporter=reporter)
        query = query.order_by(tasks.c.status_at.desc()).limit(MAX_SEARCHED)
        with db.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
            goals = ((row.context, _Goal.model_validate_json(row.body).goal.casefold()) for row in rows)
            return {context for context, goal in goals if all(word in goal for word in words)}
