"""What a chat client was told, so that its history leads back to the task."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    # PostgreSQL keeps it when a backup from before this migration is restored over it.
    op.drop_table("harness_turns", if_exists=True)
    op.create_table(
        "harness_turns",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("agent", "task", "message", "said")),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("reporter", "context", "asked", "request")),
        sa.Column("is_final", sa.Boolean, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
    )
    op.create_index("harness_turns_by_history", "harness_turns", ["agent", "reporter", "asked", "at"])
    op.create_index("harness_turns_by_context", "harness_turns", ["agent", "reporter", "context", "at"])
