"""A task gets a user, requests for approval become rows, and decisions go on record."""

import json
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_ASKING = sa.text(
    "SELECT c.agent, c.task, t.reporter, t.status_at, c.body FROM harness_calls c "
    "JOIN harness_tasks t ON t.agent = c.agent AND t.task = c.task WHERE c.state = 'asking'"
)
_ADD_APPROVAL = sa.text(
    "INSERT INTO harness_approvals (agent, id, task, reporter, asked_at, is_open, failures, body) "
    "VALUES (:agent, :id, :task, :reporter, :asked_at, TRUE, 0, :body)"
)
_ADD_TO_INBOX = sa.text("INSERT INTO harness_inboxes VALUES (:agent, :id, :reporter)")


def upgrade() -> None:
    # PostgreSQL keeps these when a backup from before this migration is restored over them.
    for name in ("harness_approvals", "harness_inboxes", "harness_audit"):
        op.drop_table(name, if_exists=True)
    op.add_column("harness_tasks", sa.Column("user_id", sa.Text, nullable=False, server_default=""))
    op.execute("UPDATE harness_tasks SET user_id = reporter")
    op.create_table(
        "harness_approvals",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("reporter", sa.Text, nullable=False),
        sa.Column("asked_at", sa.BigInteger, nullable=False),
        sa.Column("is_open", sa.Boolean, nullable=False),
        sa.Column("rule", sa.Text),
        sa.Column("notify_at", sa.BigInteger),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("harness_approvals_of_task", "harness_approvals", ["agent", "task"])
    op.create_index("harness_approvals_open", "harness_approvals", ["agent", "is_open", "asked_at", "id"])
    op.create_index("harness_approvals_to_notify", "harness_approvals", ["agent", "notify_at"])
    op.create_table(
        "harness_inboxes",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("approver", sa.Text, primary_key=True),
    )
    op.create_index("harness_inboxes_by_approver", "harness_inboxes", ["agent", "approver"])
    op.create_table(
        "harness_audit",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("task", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("harness_audit_by_time", "harness_audit", ["agent", "at", "task", "version", "position"])
    _list_open_requests(op.get_bind())


def _list_open_requests(connection: sa.Connection) -> None:
    """Until now, each was its reporter's to decide. A peer's request is listed at that peer."""
    for agent, task, reporter, asked_at, body in connection.execute(_ASKING).all():
        call = json.loads(body)
        if (request := call["request"])["type"] != "approval" or call["sub_task"]:
            continue
        key = {"agent": agent, "id": request["request_id"]}
        approval = {
            **key,
            "task_id": task,
            "user": reporter or None,
            "tool": request["tool"],
            "arguments": request["arguments"],
            "editable": (),
            "asked_at": datetime.fromtimestamp(asked_at / 1_000_000, UTC).isoformat(),
            "expires_at": None,
            "by": None,
            "warning": request["text"].partition("Approve the call ")[0].strip() or None,
        }
        row = {**key, "task": task, "reporter": reporter, "asked_at": asked_at, "body": json.dumps(approval)}
        connection.execute(_ADD_APPROVAL, row)
        connection.execute(_ADD_TO_INBOX, row)
