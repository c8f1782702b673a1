"""A run as commands print it and `runner.train` returns it."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.store.directory import RunDirectory
from runner.store.record import Record, Status


@dataclass(frozen=True)
class Run:
    id: str
    name: str | None
    status: Status
    step: int
    total_steps: int
    dir: Path
    checkpoint: Path | None
    best: dict[str, Any] | None
    """`metric`, `mode`, `value`, `step` and `path`, all `scores` of that evaluation, and a digest of its `data`."""
    parent: str | None
    mlflow_run_id: str | None
    error: str | None
    created: float
    updated: float
    config: dict[str, dict[str, Any]] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, directory: RunDirectory, record: Record, mlflow_run_id: str | None) -> "Run":
        return cls(
            id=record.id,
            name=record.config["run"]["name"],
            status=directory.status(record),
            step=record.step,
            total_steps=record.total_steps,
            dir=directory.path,
            checkpoint=directory.path / "checkpoints" / record.checkpoint if record.checkpoint else None,
            best=vars(record.best) | {"path": str(directory.best_file)} if record.best else None,
            parent=record.parent,
            mlflow_run_id=mlflow_run_id,
            error=record.error,
            created=record.created,
            updated=record.updated,
            config=record.config,
        )

    @classmethod
    def read(cls, directory: RunDirectory) -> "Run":
        return cls.of(directory, directory.read_with_edits(), directory.delivery().get("run_id"))

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(vars(self), default=str)))
