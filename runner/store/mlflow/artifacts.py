"""Copy a run's files and images to the artifacts of an MLflow run."""

import math
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from PIL import Image

from runner.store.directory import RunDirectory
from runner.store.mlflow import traffic
from runner.store.mlflow.failures import CopyError
from runner.store.mlflow.refusals import Refusals
from runner.store.mlflow.upload import MlflowStore

REFRESH_SECONDS = 30
"""How often a file that keeps changing, such as best.pt, is sent while the run trains."""
MOST_SLOW_FAILURES = 5
"""After this many files of one type in a row have used up their retries, the rest of that type are only named."""


class ArtifactSender:
    """Sends the files of one run to one MLflow run.

    Args:
        store: The MLflow store.
        run_id: The MLflow run.
        directory: The run's directory.
        versions: The size and time of each file as it was last sent, by artifact path. It is kept up to date.
        refusals: Where to note what the store refuses.
        require_run: Raises if the run's directory is gone. It is called before each upload.
    """

    def __init__(
        self,
        store: MlflowStore,
        run_id: str,
        directory: RunDirectory,
        versions: dict[str, list[int]],
        refusals: Refusals,
        require_run: Callable[[], None],
    ) -> None:
        self._store, self._run_id, self._directory, self._versions = store, run_id, directory, versions
        self._refusals, self._require_run = refusals, require_run
        self._sizes: dict[str, int] | None = None
        self._tried: dict[str, tuple[list[int], float]] = {}
        self._slow_failures: Counter[str] = Counter()

    def send(self, images: list[tuple[str, int, Path]], final: bool) -> None:
        """Send those files and `images` that are new or changed. Each image is its name, its step and its file.

        Unless this is the `final` time, a file that was sent in the last `REFRESH_SECONDS` is not sent again yet.
        """
        named = [(f"images/{key}+step+{step}", key, step, path) for key, step, path in images]
        redrawn = any(name in self._tried and self._tried[name][0] != _version(path) for name, _, _, path in named)
        if self._sizes is None or redrawn:
            self._sizes = self._store.artifact_sizes(self._run_id)
        # MLflow names an image itself, and writes the thumbnail last.
        thumbnails = {
            file.partition("+timestamp+")[0]: file for file in self._sizes if file.endswith("+compressed.webp")
        }
        uploads = []
        for name, path in self._files(images).items():
            version = _version(path)
            if version and (self._versions.get(name) != version or self._sizes.get(name) != version[0]):
                uploads.append((version, name, path, partial(self._send_file, name, path)))
        for name, key, step, path in named:
            if (version := _version(path)) and self._is_new_image(name, version, thumbnails.get(name)):
                uploads.append((version, name, path, partial(self._send_image, key, step, path, thumbnails.get(name))))
        # The smallest go first, so that an upload that stalls holds up as little as it can.
        for version, name, path, upload in sorted(uploads, key=lambda upload: upload[0]):
            tried, when = self._tried.get(name, (None, -math.inf))
            if final or (tried != version and ("+step+" in name or time.monotonic() - when > REFRESH_SECONDS)):
                self._attempt(name, path, version, upload)
                self._tried[name] = version, time.monotonic()

    def _files(self, images: list[tuple[str, int, Path]]) -> dict[str, Path]:
        directory = self._directory
        own = (directory.config_file, directory.record_file, directory.log_file, directory.best_file)
        files = {path.name: path for path in own}
        others = set(directory.artifacts.rglob("[!.]*")) - {path for _, _, path in directory.images()}
        files |= {str(path.relative_to(directory.artifacts)): path for path in others}
        # MLflow's own viewer opens at step 0, so each image's latest version is also a plain artifact.
        return files | {f"pictures/{name}.png": path for name, _, path in images}

    def _is_new_image(self, name: str, version: list[int], thumbnail: str | None) -> bool:
        if name in self._versions:
            return self._versions[name] != version or (thumbnail is None and name not in self._tried)
        sent = re.search(r"\+timestamp\+(\d+)", thumbnail or "")
        return sent is None or int(sent[1]) < version[1] // 1_000_000  # it was drawn again since

    def _attempt(self, name: str, path: Path, version: list[int], upload: Callable[[], None]) -> None:
        def watched() -> None:
            self._require_run()
            with traffic.watching(version[0], self._store.heartbeat):
                upload()

        label = str(path.relative_to(self._directory.path)) if "+step+" in name else name
        if self._slow_failures[path.suffix] >= MOST_SLOW_FAILURES:
            self._refusals.errors[label] = CopyError(f"not tried, after other {path.suffix} files had failed")
        elif self._refusals.attempt(label, watched, partial(self._check_store, besides=path)):
            self._versions[name] = version
            self._slow_failures[path.suffix] = 0
        elif _version(path) is None:  # deleted meanwhile, as the images of redone steps are
            del self._refusals.errors[label]
        elif self._refusals.errors[label].may_pass:
            self._slow_failures[path.suffix] += 1
        self._store.heartbeat(0)

    def _check_store(self, besides: Path) -> None:
        """Raise if the artifacts' store takes not even a small file. It may be another server than MLflow's."""
        self._require_run()
        small = (self._directory.config_file, self._directory.record_file, self._directory.log_file)
        first, second, *_ = (path for path in small if path != besides)
        with suppress(Exception):  # it may be refused for a reason of its own
            self._send_file(first.name, first)
            return
        self._send_file(second.name, second)

    def _send_file(self, name: str, path: Path) -> None:
        assert self._sizes is not None
        folder, _, file_name = name.rpartition("/")
        size = path.stat().st_size
        with tempfile.TemporaryDirectory() as scratch:
            twin = Path(scratch, file_name)  # MLflow names an artifact after its file
            if path == self._directory.log_file:  # it grows, and a request must be as long as it says
                shutil.copyfile(path, twin)
            else:
                twin.symlink_to(path)
            self._store.log_file(self._run_id, twin, folder or None)
        # MLflow's client puts the name into a URL as it is.
        if re.search("[#?%]", name) and name not in self._store.artifact_sizes(self._run_id):
            raise CopyError("MLflow misreads a # ? or % in a name", remedy="Rename it, and run `runner sync`.")
        self._sizes[name] = size

    def _send_image(self, key: str, step: int, path: Path, thumbnail: str | None) -> None:
        drawn = path.stat().st_mtime_ns // 1_000_000
        with Image.open(path) as file:
            image = file.convert("RGB")
        least = max(image.size) // 100 + 1  # a thin strip is padded, or MLflow's thumbnailer would fail
        image = image.crop((0, 0, max(image.width, least), max(image.height, least)))
        if thumbnail is None:
            self._store.log_image(self._run_id, image, key, step, drawn)
        else:
            self._store.replace_image(self._run_id, image, thumbnail)


def _version(path: Path) -> list[int] | None:
    """The size and time of the file at `path`, or None if there is none."""
    with suppress(FileNotFoundError):
        stat = path.stat()
        return [stat.st_size, stat.st_mtime_ns] if path.is_file() else None
    return None
