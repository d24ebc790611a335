"""A parked task gets the time of its timer, and unknown outcomes and their settlements are counted."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_DOUBTED = sa.text("SELECT agent, task, number, body FROM harness_calls WHERE doubt IS NOT NULL")
_MARK = sa.text(
    "UPDATE harness_calls SET unknown_at = :at WHERE agent = :agent AND task = :task AND number = :number"
)


def upgrade() -> None:
    for table, index, column in [
        ("harness_tasks", "harness_tasks_by_timer", "wake_at"),
        ("harness_calls", "harness_calls_unknown", "unknown_at"),
    ]:
        is_set = sa.text(f"{column} IS NOT NULL")
        op.add_column(table, sa.Column(column, sa.BigInteger))
        op.create_index(index, table, ["agent", column], sqlite_where=is_set, postgresql_where=is_set)
    # PostgreSQL keeps it when a backup from before this migration is restored over it.
    op.drop_table("harness_settlements", if_exists=True)
    op.create_table(
        "harness_settlements",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("via", sa.Text, primary_key=True),
        sa.Column("happened", sa.Boolean, primary_key=True),
        sa.Column("calls", sa.Integer, nullable=False),
    )
    connection = op.get_bind()
    for agent, task, number, body in connection.execute(_DOUBTED).all():
        entry = json.loads(body)["entry"]
        if entry.get("outcome") == "unknown" and not entry.get("settled"):
            at = round(entry["ended_at"] * 1_000_000)
            connection.execute(_MARK, {"at": at, "agent": agent, "task": task, "number": number})
