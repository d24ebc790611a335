"""The audit records of several agents, read as one."""

from collections.abc import AsyncGenerator

from tiny_harness.operations.fleet import Fleet
from tiny_harness.task.audit import AuditEntry


async def audit_entries(
    fleet: Fleet, *, since: float = 0, user: str | None = None
) -> AsyncGenerator[AuditEntry]:
    """The oldest first. `since` is in seconds since the epoch."""
    records = [member.store.audit.entries(since, user) for member in fleet.chosen]
    heads = {record: entry for record in records if (entry := await anext(record, None))}
    while heads:
        oldest = min(heads, key=lambda record: heads[record].at)
        yield heads.pop(oldest)
        if entry := await anext(oldest, None):
            heads[oldest] = entry
