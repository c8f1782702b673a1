"""The index's tables, as the newest revision in migrations/ leaves them."""

import sqlalchemy as sa

REVISION = "0003"

metadata = sa.MetaData()

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("directory", sa.Text, primary_key=True),  # its name in the root
    sa.Column("stamp", sa.Text, nullable=False),  # changes when the files that the row came from do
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
    sa.Column("finetuned", sa.Boolean, nullable=False),
    sa.Column("family", sa.Text, nullable=False),  # the same for runs that differ only in their seed
    sa.Column("tags", sa.JSON, nullable=False),
    sa.Index("ix_runs_ranking", "data", "metric", "mode", "value", "created"),
)

# The records are large, so they are kept out of `runs`, which every query scans.
records = sa.Table(
    "records", metadata, sa.Column("directory", sa.Text, primary_key=True), sa.Column("record", sa.JSON, nullable=False)
)

settings = sa.Table(
    "settings",
    metadata,
    sa.Column("directory", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),  # section/key, in lower case
    sa.Column("text", sa.Text, nullable=False),  # the value as a config would have it
    sa.Column("number", sa.Float),
    sqlite_with_rowid=False,
)

# One row for each score of a run's best evaluation.
scores = sa.Table(
    "scores",
    metadata,
    sa.Column("directory", sa.Text, primary_key=True),
    sa.Column("metric", sa.Text, primary_key=True),
    sa.Column("mode", sa.Text, nullable=False),
    sa.Column("value", sa.Float, nullable=False),
)
