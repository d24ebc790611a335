"""One agent's tasks. Every write is one transaction, and every commit wakes those who watch the task."""

import hashlib
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager

from sqlalchemy import Connection, bindparam, select

from tiny_harness.concurrency import racing
from tiny_harness.config import Settings
from tiny_harness.store import rows
from tiny_harness.store.approvals import Approvals
from tiny_harness.store.audit import Audit
from tiny_harness.store.chats import Chats
from tiny_harness.store.conversations import Conversations
from tiny_harness.store.database import Database, open_database
from tiny_harness.store.deletion import Deletion
from tiny_harness.store.files import Files
from tiny_harness.store.firings import in_the_way
from tiny_harness.store.owners import Owners
from tiny_harness.store.queries import Queries
from tiny_harness.store.search import Search
from tiny_harness.store.spending import Spending
from tiny_harness.store.tables import events
from tiny_harness.store.text import TextLog
from tiny_harness.store.tries import Tries, take_turn
from tiny_harness.store.turns import Turns
from tiny_harness.store.upkeep import Upkeep
from tiny_harness.store.watch import Watches
from tiny_harness.store.webhooks import Webhook, Webhooks
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.retries import check_retry
from tiny_harness.task.states import State
from tiny_harness.task.task import ANONYMOUS, Task
from tiny_harness.telemetry.context import acting_as
from tiny_harness.telemetry.logs import get_logger
from tiny_harness.telemetry.metrics import set_settlements, set_task_counts
from tiny_harness.telemetry.spans import Tracing, within

log = get_logger(__name__)

Edit = Callable[[Task], object]

_SEEN = select(events.c.task).where(
    events.c.agent == bindparam("of"), events.c.message_key == bindparam("key")
)


class Store:
    """A task comes with all its calls, unless `all_calls` is off: a runner needs only the last step's."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._agent = agent = settings.agent.id
        self._tracing = Tracing(settings)
        self.watches = Watches(database, agent)
        self.text = TextLog(database, agent, self.watches)
        self.queries = Queries(database, agent)
        self.search = Search(database, agent)
        self.tries = Tries(database)
        self.conversations = Conversations(database, agent)
        self.chats = Chats(database, agent)
        self.turns = Turns(database, agent)
        self.webhooks = Webhooks(database, agent)
        self.approvals = Approvals(database, settings)
        self.audit = Audit(database, agent)
        self.spending = Spending(database, agent, is_kept=settings.budget.daily_cost_per_user is not None)
        self.owners = Owners(database, agent)
        self.files = Files(database, agent)
        self.upkeep = Upkeep(database, agent)
        self.deletion = Deletion(database, agent, self.files, self.audit)

    async def get(self, task_id: str, reporter: str | None = None, *, all_calls: bool = True) -> Task:
        """Raises UnknownTask, also if a `reporter` is given and the task is not theirs."""
        stored = await self._database.read(
            lambda connection: rows.load(connection, self._agent, task_id, all_calls=all_calls)
        )
        return _of(reporter, stored.task)

    async def task_with(self, reporter: str, message_id: str, user_id: str | None = None) -> str | None:
        """The id of the task that this message opened, or that it reached as a reply with `in_any_task`.

        `user_id` is for whom a trusted reporter sent it.
        """
        key = _opening_key(reporter, reporter if user_id is None else user_id, message_id)
        return await self._database.read(lambda connection: self._seen(connection, key))

    async def create(self, task: Task, message_id: str, webhook: Webhook | None) -> Task:
        """Store a new task with its first message, or return the task that this message already made."""
        # Anonymous callers cannot be told apart, so one's message id must not find another's task.
        key = None if task.reporter == ANONYMOUS else _opening_key(task.reporter, task.user_id, message_id)

        def create(connection: Connection) -> Task:
            if key and (seen := self._seen(connection, key)):
                return rows.load(connection, self._agent, seen, all_calls=True).task
            if task.due_at is None:
                self.conversations.join(connection, task)
            elif last := in_the_way(connection, task, task.due_at):
                return rows.load(connection, self._agent, last, all_calls=True).task
            if webhook:
                self.webhooks.attach(connection, task, webhook)
            rows.save(connection, rows.Stored(task), key)
            return task

        return self._committed(await self._database.write(f"{self._agent} {task.reporter}", create))

    async def retry(self, failed_id: str, task: Task, entry: AuditEntry) -> Task:
        """Store `task` as the one successor of that task. Raises CannotRetry."""

        def retry(connection: Connection) -> Task:
            stored = rows.load(connection, self._agent, failed_id, all_calls=False, to_change=True)
            check_retry(failed := stored.task)
            take_turn(connection, task)
            failed.version, failed.retried_as, failed.new_changes = failed.version + 1, task.id, [entry]
            rows.save(connection, stored)
            self.audit.save(connection, failed.version, failed.new_audit)
            rows.save(connection, rows.Stored(task))
            return failed

        self._committed(await self._database.write(f"{self._agent} {task.reporter}", retry))
        return task

    async def change(
        self,
        task_id: str,
        edit: Edit,
        *,
        reporter: str | None = None,
        message_id: str | None = None,
        in_any_task: bool = False,
        webhook: Webhook | None = None,
        all_calls: bool = True,
    ) -> Task:
        """Apply `edit` atomically, and only once for a `message_id`. If it raises, nothing changes."""
        scope = "" if in_any_task else task_id
        key = None if message_id is None else _message_key(reporter, scope, message_id)

        def change(connection: Connection) -> Task:
            stored = rows.load(connection, self._agent, task_id, all_calls=all_calls, to_change=True)
            task = _of(reporter, stored.task)
            if not (key and self._seen(connection, key)):
                if webhook:
                    self.webhooks.attach(connection, task, webhook)
                task.version += 1
                edit(task)
                self.spending.charge(connection, task)
                rows.save(connection, stored, key)
                if entries := task.new_audit:
                    self.audit.save(connection, task.version, entries)
                    self.approvals.save(connection, task, entries)
                self.watches.announce(connection, task.id, task.version, task.state)
            return task

        return self._committed(await self._database.write(rows.lock_name(self._agent, task_id), change))

    async def refresh_metrics(self) -> None:
        set_task_counts(self._agent, await self.queries.counts())
        set_settlements(self._agent, await self.queries.unknown_count(), await self.audit.settlements())

    def _seen(self, connection: Connection, message_key: str) -> str | None:
        return connection.scalar(_SEEN, {"of": self._agent, "key": message_key})

    def _committed(self, task: Task) -> Task:
        self.watches.committed(task)
        if rows.is_pushed(task):
            self.webhooks.due.set()
        for entry in task.new_audit:
            self._report_audit(task, entry)
        if task.state.terminal and task.new_events:
            self._report_end(task)
        return task

    def _report_audit(self, task: Task, entry: AuditEntry) -> None:
        self.approvals.due.set()
        self._tracing.audited(
            task.trace,
            event=entry.event,
            task_id=task.id,
            tool=entry.tool,
            approval_id=entry.approval_id,
            by=entry.by,
            arguments=lambda: json.dumps(entry.arguments),
        )

    def _report_end(self, task: Task) -> None:
        self._tracing.task_ended(
            task.trace,
            task_id=task.id,
            context_id=task.context_id,
            state=task.state.value,
            started_at=task.created_at,
            ended_at=task.status.at,
            usage=task.own_usage,
            chain_cost=task.usage.cost_usd,
            user_id=task.user_id,
        )
        with acting_as(self._agent, task.id), within(task.trace):
            seconds = task.status.at - task.created_at
            if task.state in (State.FAILED, State.REJECTED):
                log.warning("task %s in %.2f s: %.300s", task.state.lower(), seconds, task.status.text)
            else:
                log.info("task %s in %.2f s", task.state.lower(), seconds)


def _of(reporter: str | None, task: Task) -> Task:
    if reporter not in (None, task.reporter):
        raise rows.UnknownTask
    return task


def _opening_key(reporter: str, user_id: str, message_id: str) -> str:
    """A trusted caller's users choose their ids apart. The key of its own task is that of release 0.1."""
    return _message_key(reporter, "", message_id, *(() if user_id == reporter else (user_id,)))


def _message_key(reporter: str | None, task_id: str, message_id: str, *user: str) -> str:
    return hashlib.sha256(json.dumps([reporter, task_id, message_id, *user]).encode()).hexdigest()


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncGenerator[Store]:
    async with open_database(settings) as database:
        store = Store(database, settings)
        async with racing(store.watches.run, store.text.run):
            yield store
