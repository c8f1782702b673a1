"""Add what runs are filtered and grouped by: their settings, tags and seed family."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Change the tables and empty them. The index then reads every run directory again."""
    op.execute("DELETE FROM runs")
    op.execute("DELETE FROM scores")
    with op.batch_alter_table("runs", recreate="always") as runs:
        runs.drop_column("record")
        for name, kind in (("finetuned", sa.Boolean), ("family", sa.Text), ("tags", sa.JSON)):
            runs.add_column(sa.Column(name, kind, nullable=False))
    op.create_table(
        "records", sa.Column("directory", sa.Text, primary_key=True), sa.Column("record", sa.JSON, nullable=False)
    )
    op.create_table(
        "settings",
        sa.Column("directory", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("text", sa.Text, nullable=False),
        sa.Column("number", sa.Float),
        sqlite_with_rowid=False,
    )
