"""A task gets a user, requests for approval become rows, and decisions go on record."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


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
