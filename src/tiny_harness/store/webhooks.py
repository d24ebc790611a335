"""Push configurations, each with its place in the task's event log: a transactional outbox."""

import time
from collections.abc import Collection
from typing import Annotated, NamedTuple

import anyio
from pydantic import Field, TypeAdapter
from pydantic.dataclasses import dataclass
from sqlalchemy import Connection, delete, func, insert, select, update

from tiny_harness.store import rows
from tiny_harness.store.database import Database
from tiny_harness.store.tables import events, micros, tasks, webhooks
from tiny_harness.task.events import StatusChanged
from tiny_harness.task.task import Task

MAX_WEBHOOKS = 10
LEASE_SECONDS = 15


class TooManyWebhooks(Exception):
    pass


@dataclass(frozen=True)
class Webhook:
    id: str
    url: str
    token: Annotated[str, Field(repr=False)] = ""
    scheme: str = ""
    credentials: Annotated[str, Field(repr=False)] = ""
    legacy: bool = False
    """Registered by an A2A 0.3 client, which expects that version's payload."""
    roles: tuple[str, ...] = ()
    """Of the participant who registered it. They decide how much it is shown."""


@dataclass(frozen=True)
class Delivery:
    task_id: str
    context_id: str
    reporter: str
    webhook: Webhook
    event: StatusChanged
    failures: int


class Due(NamedTuple):
    at: float
    task_id: str
    webhook_id: str
    user: str


_WEBHOOK = TypeAdapter(Webhook)
_USER = (
    select(tasks.c.user_id)
    .where(tasks.c.agent == webhooks.c.agent, tasks.c.task == webhooks.c.task)
    .scalar_subquery()
)


class Webhooks:
    def __init__(self, database: Database, agent: str) -> None:
        self._database = database
        self._agent = agent
        self.due = anyio.Event()
        """Set when a commit in this process has something to deliver."""

    def attach(self, connection: Connection, task: Task, webhook: Webhook) -> None:
        """Add or replace a webhook, in the transaction that saves `task`. It gets the events from now on."""
        key = self._key(task.id, webhook.id)
        body = _WEBHOOK.dump_json(webhook).decode()
        if not connection.execute(update(webhooks).filter_by(**key).values(body=body)).rowcount:
            siblings = select(func.count(webhooks.c.id)).filter_by(agent=self._agent, task=task.id)
            if (connection.scalar(siblings) or 0) >= MAX_WEBHOOKS:
                raise TooManyWebhooks
            sent = task.seq - len(task.new_events)
            connection.execute(insert(webhooks).values(**key, body=body, sent_seq=sent, failures=0))
        task.has_webhooks = True

    async def of(self, task_id: str) -> list[Webhook]:
        query = select(webhooks.c.body).filter_by(agent=self._agent, task=task_id).order_by(webhooks.c.id)
        return await self._database.read(lambda db: [*map(_WEBHOOK.validate_json, db.scalars(query))])

    async def remove(self, task_id: str, webhook_id: str) -> None:
        statement = delete(webhooks).filter_by(**self._key(task_id, webhook_id))
        await self._database.write(rows.lock_name(self._agent, task_id), lambda db: db.execute(statement))

    async def upcoming(self, limit: int, not_of: Collection[str] = ()) -> list[Due]:
        """The webhooks with something to deliver, the soonest first, leaving out those users'."""
        query = (
            select(webhooks.c.due_at, webhooks.c.task, webhooks.c.id, _USER)
            .where(webhooks.c.agent == self._agent, webhooks.c.due_at.is_not(None), _USER.not_in(not_of))
            .order_by(webhooks.c.due_at)
            .limit(limit)
        )
        return await self._database.read(lambda db: [Due(at / 1e6, *rest) for at, *rest in db.execute(query)])

    async def claim(self, task_id: str, webhook_id: str) -> Delivery | None:
        """Lease the webhook's next event, if one is due. A lease that a crash leaves behind runs out."""
        key = self._key(task_id, webhook_id)

        def claim(connection: Connection) -> Delivery | None:
            row = connection.execute(select(webhooks).filter_by(**key)).first()
            if row is None or row.due_at is None or row.due_at > micros(time.time()):
                return None
            unsent = select(events.c.body).filter_by(agent=self._agent, task=task_id, kind="status")
            body = connection.scalar(
                unsent.where(events.c.seq > row.sent_seq).order_by(events.c.seq).limit(1)
            )
            lease = micros(time.time() + LEASE_SECONDS) if body else None
            connection.execute(update(webhooks).filter_by(**key).values(due_at=lease))
            if not (body and isinstance(event := rows.EVENT.validate_json(body), StatusChanged)):
                return None
            whose = select(tasks.c.context, tasks.c.reporter).filter_by(agent=self._agent, task=task_id)
            context, reporter = connection.execute(whose).one()
            return Delivery(task_id, context, reporter, _WEBHOOK.validate_json(row.body), event, row.failures)

        return await self._database.write(rows.lock_name(self._agent, task_id), claim)

    async def release(self, delivery: Delivery, retry_in: float | None) -> None:
        """Go on to the next event, or try this one again in `retry_in` seconds."""
        seq = delivery.event.seq
        progress = (
            {"sent_seq": seq, "failures": 0} if retry_in is None else {"failures": delivery.failures + 1}
        )
        statement = (
            update(webhooks)
            .filter_by(**self._key(delivery.task_id, delivery.webhook.id))
            .where(webhooks.c.sent_seq < seq)
            .values(**progress, due_at=micros(time.time() + (retry_in or 0)))
        )
        await self._database.write(
            rows.lock_name(self._agent, delivery.task_id), lambda db: db.execute(statement)
        )

    def _key(self, task_id: str, webhook_id: str) -> dict[str, str]:
        return {"agent": self._agent, "task": task_id, "id": webhook_id}
