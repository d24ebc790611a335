"""What each user has spent on each day."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # PostgreSQL keeps it when a backup from before this migration is restored over it.
    op.drop_table("harness_spending", if_exists=True)
    op.create_table(
        "harness_spending",
        sa.Column("agent", sa.Text, primary_key=True),
        sa.Column("user_id", sa.Text, primary_key=True),
        sa.Column("day", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("nanodollars", sa.BigInteger, nullable=False),
    )
    op.create_index("harness_spending_by_day", "harness_spending", ["agent", "day"])
