"""A run's directory, which is the only truth about the run."""

import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.errors import InputError
from runner.store import lock
from runner.store.record import Record, Status
from runner.store.tags import with_edits
from runner.system import atomic

if TYPE_CHECKING:
    from PIL.Image import Image


def resolve_root(root: str | Path | None) -> Path:
    path = Path(root or os.environ.get("RUNNER_ROOT") or "runs").expanduser().resolve()
    if not next(place for place in (path, *path.parents) if place.exists()).is_dir():
        raise InputError(f"The root {path} cannot be a directory, because a file is in the way. Choose another --root.")
    return path


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def root(self) -> Path:
        return self.path.parent

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def best_file(self) -> Path:
        return self.path / "best.pt"

    @property
    def info_file(self) -> Path:
        """What the task's `describe` returned."""
        return self.path / "info.pt"

    @property
    def dump_file(self) -> Path:
        """The step that failed."""
        return self.path / "dump.pt"

    @property
    def mlflow_state_file(self) -> Path:
        """What MLflow has of this run."""
        return self.path / "mlflow.json"

    @property
    def tags_file(self) -> Path:
        """What `runner tag` changed."""
        return self.path / "labels.json"

    @property
    def slurm(self) -> Path:
        """What was submitted to a cluster, and the jobs' output."""
        return self.path / "slurm"

    @property
    def artifacts(self) -> Path:
        return self.path / "artifacts"

    @property
    def _deleting(self) -> Path:
        return self.path / "deleting.json"

    def checkpoint_file(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}.pt"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        named = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.path.glob("checkpoints/*.pt"))
        return dict(sorted((int(match[1]), self.path / "checkpoints" / match[0]) for match in named if match))

    def image_file(self, name: str, step: int) -> Path:
        return self.artifacts / "images" / (re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:100] or "_") / f"{step:08d}.png"

    def images(self) -> list[tuple[str, int, Path]]:
        """The name, step and file of each."""
        files = sorted(self.artifacts.glob("images/*/*.png"))
        return [(path.parent.name, int(path.stem), path) for path in files if path.stem.isdigit()]

    def exists(self) -> bool:
        return self.record_file.is_file()

    def read(self) -> Record:
        return Record.read(self.record_file)

    def read_with_edits(self) -> Record:
        """The record as it is shown and copied: with the edits of `runner tag`."""
        record = self.read()
        record.config["run"] = with_edits(self.tags_file, record.config["run"])
        return record

    def write(self, record: Record) -> None:
        record.updated = time.time()
        atomic.write_json(self.record_file, record.to_dict())

    def status(self, record: Record) -> Status:
        if record.status != "running" or lock.is_held(self.path):
            return record.status
        with suppress(InputError):  # it may have ended in good order since the record was read
            record = self.read()
        return "crashed" if record.status == "running" else record.status

    def delivery(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.mlflow_state_file.read_bytes()))
        return {}

    @property
    def half_deleted(self) -> bool:
        return self._deleting.exists() and not self.exists()

    def delete(self) -> list[str]:
        """Empty the directory, under its lock, and return the uuids that MLflow should retire.

        The record is set aside first and stays until `tidy`, so that a deletion that is cut short can be completed.
        The lock file stays too: without it a second process could lock the run at once. So does what a job needs.
        """
        if self.exists():
            self.record_file.replace(self._deleting)
        else:
            self._deleting.touch()
        for path in self.path.iterdir():
            if path.name in ("lock", "lock.json", self._deleting.name, self.slurm.name):
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        with suppress(InputError):
            old = Record.read(self._deleting)
            return [*old.retired, old.uuid]
        return []

    def tidy(self) -> None:
        """Remove what a killed process left half written. Call it under the lock, once the record is written."""
        for path in [self._deleting, *self.path.rglob(f".*{atomic.PARTIAL}")]:
            path.unlink(missing_ok=True)


def save_images(directory: RunDirectory, step: int, images: "Mapping[str, Image]") -> None:
    """As with metrics, a step's first picture stands."""
    for name, image in images.items():
        if not (path := directory.image_file(name, step)).exists():
            with atomic.replacing(path) as file:
                image.save(file, "PNG", compress_level=1)
