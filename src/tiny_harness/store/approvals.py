"""The approvals that this agent has asked for: each approver's inbox, and the notices to send."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
from sqlalchemy import Connection, delete, insert, literal, select, tuple_, update

from tiny_harness.config import Settings
from tiny_harness.store.database import Database
from tiny_harness.store.tables import approvals, inboxes, micros
from tiny_harness.store.webhooks import LEASE_SECONDS
from tiny_harness.task.approvals import Approval, Audience, NamedFile, Terms
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.people import Participant, names_of
from tiny_harness.task.snapshot import MAX_WEIGHT
from tiny_harness.task.task import Task
from tiny_harness.task.waiting import moment

PAGE_SIZE = 100
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Page:
    approvals: list[Approval]
    has_more: bool = False


@dataclass(frozen=True)
class Notice:
    approval: Approval
    failures: int


class Approvals:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._agent = database, settings.agent.id
        self._notifies, self._rules = bool(settings.approvals.webhook), settings.tools.rules_digest
        self.due = anyio.Event()
        """Set when a commit in this process may have a notice to send."""

    def save(self, connection: Connection, task: Task, entries: Collection[AuditEntry]) -> None:
        """Open and close what those entries tell of, in the transaction that saves `task`."""
        for entry in entries:
            if entry.call is None:
                continue
            if entry.event == "requested" and (terms := task.calls[entry.call].terms):
                self._open(connection, task, entry, terms)
            elif entry.approval_id and entry.event != "requested":
                key = {"agent": self._agent, "id": entry.approval_id}
                # A peer chooses the id of the request that we pass on, so the task is named too.
                close = update(approvals).filter_by(**key, task=task.id).values(is_open=False)
                if connection.execute(close).rowcount:
                    connection.execute(delete(inboxes).filter_by(**key))

    async def find(self, approval_id: str) -> tuple[Approval, Audience] | None:
        """Open or not, for as long as its task is kept."""
        query = select(approvals.c.body, approvals.c.reporter).filter_by(agent=self._agent, id=approval_id)
        row = await self._database.read(lambda connection: connection.execute(query).first())
        return None if row is None else _read(row.body, row.reporter)

    async def page(self, approver: Participant | None, after: str | None) -> Page:
        """The open ones that `approver` may decide, or with None all: the oldest first, after that id."""
        order = (approvals.c.asked_at, approvals.c.id)
        query = select(approvals.c.body, approvals.c.reporter).filter_by(agent=self._agent, is_open=True)
        if approver:
            names = [approver.id, *names_of(approver)]
            theirs = select(inboxes.c.id).filter_by(agent=self._agent).where(inboxes.c.approver.in_(names))
            query = query.where(approvals.c.id.in_(theirs))

        def page(db: Connection) -> Page:
            last = after and db.execute(select(*order).filter_by(agent=self._agent, id=after)).first()
            rest = query.where(tuple_(*order) > tuple_(*map(literal, last))) if last else query
            found, room, now = list[Approval](), MAX_WEIGHT, datetime.now(UTC)
            with db.execute(rest.order_by(*order).execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
                for row in rows:
                    approval, audience = _read(row.body, row.reporter)
                    expired = approval.expires_at and approval.expires_at <= now
                    if expired or (approver and not audience.admits(approver)):
                        continue
                    room -= len(row.body)
                    if (found and room < 0) or len(found) == PAGE_SIZE:
                        return Page(found, has_more=True)
                    found.append(approval)
            return Page(found)

        return await self._database.read(page)

    async def tasks_under_other_rules(self) -> list[str]:
        """Those with a request that has been open since before the rules were edited."""
        query = select(approvals.c.task).filter_by(agent=self._agent, is_open=True).distinct()
        query = query.where(approvals.c.rule.is_distinct_from(self._rules))
        return await self._database.read(lambda db: [*db.scalars(query)])

    async def mark_rechecked(self, task_id: str) -> None:
        """So that a request which the edit did not touch is not looked at again at every start."""
        mark = update(approvals).filter_by(agent=self._agent, task=task_id).values(rule=self._rules)
        await self._database.write(None, lambda connection: connection.execute(mark))

    async def next_notices(self, limit: int) -> list[tuple[str, int]]:
        """The id of each and when it is due, the soonest first."""
        query = select(approvals.c.id, approvals.c.notify_at).filter_by(agent=self._agent)
        query = query.where(approvals.c.notify_at.is_not(None)).order_by(approvals.c.notify_at).limit(limit)
        return await self._database.read(lambda db: [(key, at) for key, at in db.execute(query)])

    async def claim_notice(self, approval_id: str, due_at: int) -> Notice | None:
        """Lease it, unless another process has. A lease that a crash leaves behind runs out."""
        lease = update(approvals).filter_by(agent=self._agent, id=approval_id, notify_at=due_at)
        lease = lease.values(notify_at=micros(time.time() + LEASE_SECONDS))
        claim = lease.returning(approvals.c.body, approvals.c.failures)
        rows = await self._database.write(None, lambda connection: connection.execute(claim).all())
        return next((Notice(Approval.model_validate_json(body), failures) for body, failures in rows), None)

    async def release_notice(self, notice: Notice, retry_in: float | None) -> None:
        due_at = None if retry_in is None else micros(time.time() + retry_in)
        release = update(approvals).filter_by(agent=self._agent, id=notice.approval.id)
        release = release.values(notify_at=due_at, failures=notice.failures + 1)
        await self._database.write(None, lambda connection: connection.execute(release))

    def _open(self, connection: Connection, task: Task, entry: AuditEntry, terms: Terms) -> None:
        approval = Approval(
            id=entry.approval_id or "",
            agent=self._agent,
            task_id=task.id,
            user=entry.user,
            tool=entry.tool or "",
            arguments=entry.arguments,
            editable=terms.editable,
            asked_at=entry.at,
            expires_at=moment(task.budget.capped(terms.expires_at)) if terms.expires_at else None,
            by=terms.by,
            warning=terms.warning or None,
            only_lower=terms.only_lower,
            files=tuple(NamedFile.model_validate(file, from_attributes=True) for file in terms.files),
        )
        key, for_staff = {"agent": self._agent, "id": approval.id}, terms.by is not None
        connection.execute(
            insert(approvals).values(
                **key,
                task=task.id,
                reporter=task.reporter,
                asked_at=micros(entry.at.timestamp()),
                is_open=True,
                rule=self._rules,
                notify_at=micros(time.time()) if for_staff and self._notifies else None,
                failures=0,
                body=approval.model_dump_json(),
            )
        )
        for approver in {task.user_id} if terms.by is None else set(terms.by):
            connection.execute(insert(inboxes).values(**key, approver=approver))


def _read(body: str, reporter: str) -> tuple[Approval, Audience]:
    approval = Approval.model_validate_json(body)
    return approval, Audience(approval.by, approval.user or "", reporter)
