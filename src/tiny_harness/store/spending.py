"""What each user's tasks have cost on each day. It is kept only for an agent with a daily limit."""

import time

from sqlalchemy import Connection, delete, select

from tiny_harness.store.database import Database
from tiny_harness.store.statement import insert_into
from tiny_harness.store.tables import spending
from tiny_harness.task.task import Task
from tiny_harness.task.transcript import COST_DIGITS

_PER_DOLLAR = 10**COST_DIGITS
_ADD = insert_into(
    "harness_spending",
    "agent, user_id, day, nanodollars",
    "ON CONFLICT (agent, user_id, day) "
    "DO UPDATE SET nanodollars = harness_spending.nanodollars + excluded.nanodollars",
)


class Spending:
    def __init__(self, database: Database, agent: str, *, is_kept: bool) -> None:
        self._database, self._agent, self._is_kept = database, agent, is_kept

    def charge(self, connection: Connection, task: Task) -> None:
        """Count what the task and its children have newly cost, in the transaction that then saves it."""
        if self._is_kept and (cost := task.usage.least_cost_usd) > task.charged_usd:
            more, task.charged_usd = round((cost - task.charged_usd) * _PER_DOLLAR), cost
            whose = {"agent": self._agent, "user_id": task.user_id, "day": _today()}
            _ADD.run(connection, [{**whose, "nanodollars": more}])

    async def today(self, user_id: str) -> float:
        query = select(spending.c.nanodollars).filter_by(agent=self._agent, user_id=user_id, day=_today())
        return (await self._database.read(lambda db: db.scalar(query)) or 0) / _PER_DOLLAR

    async def forget(self, user_id: str) -> int:
        """Returns the number of days that were kept."""
        theirs = delete(spending).filter_by(agent=self._agent, user_id=user_id)
        return await self._database.write(None, lambda connection: connection.execute(theirs).rowcount)

    async def prune(self) -> None:
        """Yesterday stays, as another machine's clock may not have reached midnight."""
        old = (spending.c.agent == self._agent, spending.c.day < _today() - 1)
        if await self._database.read(lambda db: db.scalar(select(spending.c.day).where(*old).limit(1))):
            await self._database.write(None, lambda db: db.execute(delete(spending).where(*old)))


def _today() -> int:
    return int(time.time() // 86400)
