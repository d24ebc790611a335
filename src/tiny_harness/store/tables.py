"""The schema. The agent id leads every key, so agents can share a database and never meet.

A `body` is the JSON of a value from `tiny_harness.task`; other columns repeat what queries need of it.
Times are microseconds since the epoch. A change here needs a migration.
"""

from typing import TypedDict

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TextClause,
    event,
    text,
)

from tiny_harness.task.states import State

metadata = MetaData()

ENDED = [state.value for state in State if state.terminal]
UNFINISHED = [state.value for state in State if not state.terminal]


class _Partial(TypedDict):
    sqlite_where: TextClause
    info: dict[str, TextClause]


def _key(name: str) -> Column[str]:
    return Column(name, Text, primary_key=True)


def _only(condition: str, on_postgres: str | None = None) -> _Partial:
    return {"sqlite_where": text(condition), "info": {"postgres": text(on_postgres or condition)}}


@event.listens_for(metadata, "before_create")
def add_postgres_conditions(_: MetaData, connection: Connection, **_options: object) -> None:
    """Giving an index `postgresql_where` at once would load that dialect for those who use SQLite too."""
    if connection.dialect.name == "postgresql":
        for index in (index for table in metadata.tables.values() for index in table.indexes):
            index.dialect_options["postgresql"]["where"] = index.info.get("postgres")


def micros(seconds: float) -> int:
    return round(seconds * 1_000_000)


agents = Table(
    "harness_agents",
    metadata,
    _key("agent"),
    Column("temporal", Text, nullable=False),
    Column("heartbeat_at", BigInteger),
)

tasks = Table(
    "harness_tasks",
    metadata,
    _key("agent"),
    _key("task"),
    Column("reporter", Text, nullable=False),
    Column("context", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("status_at", BigInteger, nullable=False),
    Column("seq", Integer, nullable=False),
    Column("pending_wake", Integer, nullable=False),
    Column("busy", Boolean, nullable=False),  # It needs a running workflow: it is neither parked nor done.
    Column("body", Text, nullable=False),
    Column("batch", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("text_from", Integer, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("wake_at", BigInteger),  # When its workflow's timer should fire, if it is not busy.
    Index("harness_tasks_by_timer", "agent", "wake_at", **_only("wake_at IS NOT NULL")),
    Index("harness_tasks_by_reporter", "agent", "reporter", "status_at", "task"),
    Index("harness_tasks_by_context", "agent", "reporter", "context", "created_at"),
    Index("harness_tasks_by_state", "agent", "state", "reporter", "status_at", "task"),
    Index("harness_tasks_by_change", "agent", "state", "status_at", "task"),
    Index("harness_tasks_by_user", "agent", "user_id", "state", "status_at", "task"),
    Index("harness_tasks_to_wake", "agent", "pending_wake"),
    Index("harness_tasks_busy", "agent", **_only("busy = 1", on_postgres="busy")),
)

# One row for each trouble of a task, and one for what it waits for. Most tasks have none.
flags = Table(
    "harness_flags",
    metadata,
    _key("agent"),
    _key("task"),
    _key("flag"),
    Column("user_id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("status_at", BigInteger, nullable=False),
    Index("harness_flags_by_change", "agent", "flag", "state", "status_at", "task"),
    Index("harness_flags_by_user", "agent", "flag", "user_id", "state", "status_at", "task"),
)

calls = Table(
    "harness_calls",
    metadata,
    _key("agent"),
    _key("task"),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("conversation", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("doubt", Text),  # Its fingerprint, if a repeat of it has to know of it.
    Column("body", Text, nullable=False),
    Column("unknown_at", BigInteger),  # Since when its outcome is unknown, until it is settled.
    Index("harness_calls_in_doubt", "agent", "conversation", "doubt", **_only("doubt IS NOT NULL")),
    Index("harness_calls_unknown", "agent", "unknown_at", **_only("unknown_at IS NOT NULL")),
)

owners = Table(
    "harness_owners", metadata, _key("agent"), _key("id"), Column("seen_at", BigInteger, nullable=False)
)

# Counting tasks by rows would slow every listing as the store grows.
tallies = Table(
    "harness_tallies",
    metadata,
    _key("agent"),
    _key("reporter"),
    _key("state"),
    Column("tasks", Integer, nullable=False),
)

entries = Table(
    "harness_entries",
    metadata,
    _key("agent"),
    _key("task"),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("body", Text, nullable=False),
)

events = Table(
    "harness_events",
    metadata,
    _key("agent"),
    _key("task"),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("in_history", Boolean, nullable=False),
    Column("message_key", Text),
    Column("body", Text, nullable=False),
    Index(
        "harness_events_by_message", "agent", "message_key", unique=True, **_only("message_key IS NOT NULL")
    ),
)

webhooks = Table(
    "harness_webhooks",
    metadata,
    _key("agent"),
    _key("task"),
    _key("id"),
    Column("sent_seq", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("due_at", BigInteger),
    Column("body", Text, nullable=False),
    Index("harness_webhooks_due", "agent", "due_at"),
)

approvals = Table(
    "harness_approvals",
    metadata,
    _key("agent"),
    _key("id"),
    Column("task", Text, nullable=False),
    Column("reporter", Text, nullable=False),
    Column("asked_at", BigInteger, nullable=False),
    Column("is_open", Boolean, nullable=False),
    Column("rule", Text),  # A digest of the agent's rules when it was last held against them.
    Column("notify_at", BigInteger),  # When the approvers' webhook is next tried.
    Column("failures", Integer, nullable=False),
    Column("body", Text, nullable=False),
    Index("harness_approvals_of_task", "agent", "task"),
    Index("harness_approvals_open", "agent", "is_open", "asked_at", "id"),
    Index("harness_approvals_to_notify", "agent", "notify_at"),
)

# One row for each person or role that an open request is for, so that an inbox is one query.
inboxes = Table(
    "harness_inboxes",
    metadata,
    _key("agent"),
    _key("id"),
    _key("approver"),
    Index("harness_inboxes_by_approver", "agent", "approver"),
)

audit = Table(
    "harness_audit",
    metadata,
    _key("agent"),
    _key("task"),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("at", BigInteger, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("body", Text, nullable=False),
    Index("harness_audit_by_time", "agent", "at", "task", "version", "position"),
    Index("harness_audit_by_user", "agent", "user_id", "at"),
)

# The operator's command exports no metric, so settlements are counted here.
settlements = Table(
    "harness_settlements",
    metadata,
    _key("agent"),
    _key("via"),
    Column("happened", Boolean, primary_key=True),
    Column("calls", Integer, nullable=False),
)

# For clients that send a chat's history in place of ids. `asked` and `said` are digests, and not the text.
turns = Table(
    "harness_turns",
    metadata,
    _key("agent"),
    _key("task"),
    _key("message"),
    _key("said"),
    Column("reporter", Text, nullable=False),
    Column("context", Text, nullable=False),
    Column("asked", Text, nullable=False),
    Column("request", Text, nullable=False),
    Column("is_final", Boolean, nullable=False),
    Column("at", BigInteger, nullable=False),
    Index("harness_turns_by_history", "agent", "reporter", "asked", "at"),
    Index("harness_turns_by_context", "agent", "reporter", "context", "at"),
)

spending = Table(
    "harness_spending",
    metadata,
    _key("agent"),
    _key("user_id"),
    Column("day", Integer, primary_key=True, autoincrement=False),  # Since the epoch, in UTC.
    Column("nanodollars", BigInteger, nullable=False),
    Index("harness_spending_by_day", "agent", "day"),
)

# The row comes before the file's bytes. It gets its conversation in the commit that gives the task the file.
files = Table(
    "harness_files",
    metadata,
    _key("agent"),
    _key("task"),
    _key("file"),
    Column("conversation", Text),
    Column("first_call", Integer, nullable=False),  # The first of the task's calls that may name it.
    Column("stored_at", BigInteger, nullable=False),
    Column("body", Text, nullable=False),
    Index("harness_files_by_conversation", "agent", "conversation", "stored_at"),
)

file_pieces = Table(
    "harness_file_pieces",
    metadata,
    _key("agent"),
    _key("task"),
    _key("file"),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("data", LargeBinary, nullable=False),
)
