"""The files of a run directory. It is the only truth about a run: the index and MLflow are copies of it."""

import json
import os
import re
import shutil
import time
import zipfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.values import digest
from runner.errors import InputError
from runner.store import lock
from runner.store.record import Record, Status
from runner.store.tags import with_edits
from runner.system import atomic

if TYPE_CHECKING:
    from PIL.Image import Image


def resolve_root(root: str | Path | None) -> Path:
    """The absolute path of the folder that holds the runs: `root`, else `RUNNER_ROOT`, else ./runs."""
    path = Path(root or os.environ.get("RUNNER_ROOT") or "runs").expanduser().resolve()
    if not next(place for place in (path, *path.parents) if place.exists()).is_dir():
        raise InputError(f"The root {path} cannot be a directory, because a file is in the way. Choose another --root.")
    return path


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one run, at `path`. It names the run's files, and need not exist yet.

    Queued SLURM jobs hold pickles of this class, so its import path and its field must not change.
    """

    path: Path

    @property
    def root(self) -> Path:
        """The folder that holds this run and its siblings."""
        return self.path.parent

    @property
    def record_file(self) -> Path:
        """run.json, which holds the run's `Record`."""
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        """config.yaml, the merged config in a form that `-c` reads."""
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        """metrics.jsonl, the metrics log."""
        return self.path / "metrics.jsonl"

    @property
    def log_file(self) -> Path:
        """train.log, the log of all the run's launches."""
        return self.path / "train.log"

    @property
    def best_file(self) -> Path:
        """best.pt, the weights with the best validation score."""
        return self.path / "best.pt"

    @property
    def info_file(self) -> Path:
        """info.pt, which holds what the task's `describe` returned."""
        return self.path / "info.pt"

    @property
    def dump_file(self) -> Path:
        """dump.pt, the state and batch of a failed step, for `runner replay`."""
        return self.path / "dump.pt"

    @property
    def mlflow_state_file(self) -> Path:
        """mlflow.json, which says where the run's MLflow copy is and what has been sent to it."""
        return self.path / "mlflow.json"

    @property
    def tags_file(self) -> Path:
        """labels.json, which holds the edits that `runner tag` made."""
        return self.path / "labels.json"

    @property
    def slurm(self) -> Path:
        """The folder for what was submitted to SLURM, and for the jobs' output."""
        return self.path / "slurm"

    @property
    def artifacts(self) -> Path:
        """The folder for images, evaluations and provenance. Its files are also copied to MLflow."""
        return self.path / "artifacts"

    @property
    def _deleting(self) -> Path:
        return self.path / "deleting.json"

    def checkpoint_file(self, step: int) -> Path:
        """The path of the checkpoint for `step`, whether or not it exists."""
        return self.path / "checkpoints" / f"step-{step:08d}.pt"

    def checkpoints(self) -> dict[int, Path]:
        """The checkpoints on disk by step, oldest first."""
        named = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.path.glob("checkpoints/*.pt"))
        return dict(sorted((int(match[1]), self.path / "checkpoints" / match[0]) for match in named if match))

    def image_file(self, name: str, step: int) -> Path:
        """The path of the logged image `name` at `step`. Characters that are unsafe in a path are replaced."""
        return self.artifacts / "images" / _folder_name(name) / f"{step:08d}.png"

    def images(self) -> list[tuple[str, int, Path]]:
        """The name, step and file of each logged image."""
        files = sorted(self.artifacts.glob("images/*/*.png"))
        return [(path.parent.name, int(path.stem), path) for path in files if path.stem.isdigit()]

    def exists(self) -> bool:
        """Whether there is a run here. A directory without run.json is none."""
        return self.record_file.is_file()

    def read(self) -> Record:
        """Read run.json. Raises InputError if it is missing or damaged."""
        return Record.read(self.record_file)

    def read_with_edits(self) -> Record:
        """Read run.json and apply the edits of `runner tag`. The result is for showing, not for writing back."""
        record = self.read()
        record.config["run"] = with_edits(self.tags_file, record.config["run"])
        return record

    def write(self, record: Record) -> None:
        """Replace run.json with `record`, and set its `updated` time. The caller must hold the run's lock."""
        record.updated = time.time()
        atomic.write_json(self.record_file, record.to_dict())

    def status(self, record: Record) -> Status:
        """The run's status now: that of `record`, or `crashed` if that says running and nobody holds the lock."""
        if record.status != "running" or lock.is_held(self.path):
            return record.status
        with suppress(InputError):  # it may have ended in good order since the record was read
            record = self.read()
        return "crashed" if record.status == "running" else record.status

    def mlflow_state(self) -> dict[str, Any]:
        """The contents of mlflow.json, or an empty dict if the run has not been copied to MLflow."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.mlflow_state_file.read_bytes()))
        return {}

    @property
    def half_deleted(self) -> bool:
        """Whether a `--delete` was interrupted before the new run's record was written."""
        return self._deleting.exists() and not self.exists()

    def delete(self) -> list[str]:
        """Empty the directory, and return the uuids that MLflow should retire. The caller must hold the lock.

        The record is renamed first, and stays until a new one is written, so that an interrupted deletion can be
        completed. The lock file stays too: without it, a second process could lock the run at once. The slurm folder
        stays because a job may need it.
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

    def remove_leftovers(self) -> None:
        """Remove what a killed process left half written. Call it under the lock, once the record is written."""
        for path in [self._deleting, *self.path.rglob(f".*{atomic.PARTIAL}")]:
            path.unlink(missing_ok=True)


def _folder_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:100] or "_"


def is_intact(checkpoint: Path) -> bool:
    """Whether the file `checkpoint` is whole, going by its archive's checksums. It needs no torch."""
    with suppress(OSError, EOFError, zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(checkpoint) as archive:
        return archive.testzip() is None
    return False


def save_images(directory: RunDirectory, step: int, images: "Mapping[str, Image]") -> None:
    """Save `images`, by name, as PNG files of `step` in the run's `directory`.

    As with metrics, the first record stands: an image that exists already is not replaced.
    """
    folders = Counter(map(_folder_name, images))
    for name, image in images.items():
        if folders[_folder_name(name)] > 1:  # such as two names with no ASCII letter, which must not share a file
            name = f"{_folder_name(name)[:90]}_{digest(name)[:8]}"
        if not (path := directory.image_file(name, step)).exists():
            atomic.write_image(path, image, compress_level=1)
