"""Index the runs by what they are ranked by, so that the best of a set is found without reading the others."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Add the index. The rows stay as they are."""
    op.create_index("ix_runs_ranking", "runs", ["data", "metric", "mode", "value", "created"])
