"""Files."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    def key() -> list[sa.Column[str]]:
        return [sa.Column(name, sa.Text, primary_key=True) for name in ("agent", "task", "file")]

    # PostgreSQL keeps them when a backup from before this migration is restored over it.
    op.drop_table("harness_files", if_exists=True)
    op.drop_table("harness_file_pieces", if_exists=True)
    op.create_table(
        "harness_files",
        *key(),
        sa.Column("conversation", sa.Text),
        sa.Column("first_call", sa.Integer, nullable=False),
        sa.Column("stored_at", sa.BigInteger, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("harness_files_by_conversation", "harness_files", ["agent", "conversation", "stored_at"])
    op.create_table(
        "harness_file_pieces",
        *key(),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
