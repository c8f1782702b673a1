"""The first revision of the index: runs and their best scores."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    """Create the `runs` and `scores` tables."""
    op.create_table(
        "runs",
        sa.Column("directory", sa.Text, primary_key=True),
        sa.Column("stamp", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False, index=True),
        sa.Column("name", sa.Text, index=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("experiment", sa.Text, nullable=False),
        sa.Column("parent", sa.Text),
        sa.Column("metric", sa.Text),
        sa.Column("mode", sa.Text),
        sa.Column("value", sa.Float),
        sa.Column("data", sa.Text),
        sa.Column("created", sa.Float, nullable=False),
        sa.Column("mlflow_run_id", sa.Text),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_table(
        "scores",
        sa.Column("directory", sa.Text, primary_key=True),
        sa.Column("metric", sa.Text, primary_key=True),
        sa.Column("mode", sa.Text, nullable=False),
        sa.Column("value", sa.Float, nullable=False),
    )
