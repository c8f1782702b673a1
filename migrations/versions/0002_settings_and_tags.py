"""What runs are filtered and grouped by. The rows go, and are read again from the run directories."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.execute("DELETE FROM runs")
    op.execute("DELETE FROM scores")
    with op.batch_alter_table("runs", recreate="always") as runs:
        # Before the long record, which a query would otherwise have to read past.
        for name, kind in (("finetuned", sa.Boolean), ("family", sa.Text), ("tags", sa.JSON), ("settings", sa.JSON)):
            runs.add_column(sa.Column(name, kind, nullable=False), insert_before="record")
    op.create_index("ix_runs_stamp", "runs", ["directory", "stamp"])
