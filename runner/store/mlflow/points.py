"""Copy a metrics log to an MLflow run, and notice when the log no longer holds what was sent.

A resumed run cuts its log short if redone steps give other values, and MLflow cannot delete points. So two tags of the
MLflow run say how far it has got. `runner.journal` is the length of the log that it has in full. `runner.sent` is the
length and checksum of the log that it may have points from, and is written before those points are.

Every write can be repeated: a point that is sent again has the same timestamp, so MLflow takes it for the same point.
"""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.store.metrics import Entry, read_metrics
from runner.store.mlflow.fields import key_for
from runner.store.mlflow.refusals import Refusals
from runner.store.mlflow.upload import MlflowRun, MlflowStore, Point

COMPLETE_TAG = "runner.journal"
SENT_TAG = "runner.sent"
BATCH = 900  # MLflow takes 1,000 points in a call


@dataclass(frozen=True)
class Prefix:
    """The first `length` bytes of a log, which have this `checksum`."""

    length: int = 0
    checksum: int = 0

    def extended(self, path: Path, limit: float = math.inf) -> "Prefix":
        """This prefix and the complete lines that follow it in the log at `path`, up to `limit` bytes in all."""
        length, checksum = self.length, self.checksum
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(length)
            while length < limit and (block := file.read(int(min(1 << 20, limit - length)))):
                block += b"" if block.endswith(b"\n") else file.readline()
                lines = block[: block.rfind(b"\n") + 1]
                length, checksum = length + len(lines), zlib.crc32(lines, checksum)
                if len(lines) < len(block):
                    break
        return Prefix(length, checksum)

    def starts(self, path: Path) -> bool:
        """Whether the log at `path` begins with this prefix."""
        return Prefix().extended(path, self.length) == self


class PointSender:
    """Sends the log at `path` to an MLflow run in `store`. What that refuses is noted in `refusals`."""

    def __init__(self, store: MlflowStore, path: Path, refusals: Refusals) -> None:
        self._store, self._path, self._refusals = store, path, refusals
        self._tried = 0  # beyond `runner.journal` if a point was refused

    def can_continue(self, run: MlflowRun) -> bool:
        """Whether all the points of `run` are in the log. If so, its tags are made to say how far it has got."""
        sent, complete = _sent(run), _complete(run)
        if sent and complete <= sent.length and sent.starts(self._path):
            return True
        if not self._path.exists():  # a lost log is no reason to lose its copy too
            return True
        # The log was cut, but perhaps before those points went out. Or the run is older than the checksum.
        whole = Prefix().extended(self._path)
        remote = {(p.key, p.step, p.timestamp): p.value for p in self._store.points(run)}
        keys, self._tried, complete, missing = set(), 0, 0, False
        for entry in read_metrics(self._path) if remote else ():
            for point in _points(entry):
                keys.add(point.key)
                value = remote.pop((point.key, point.step, point.timestamp), None)
                if value is None:
                    missing = True
                elif math.isfinite(point.value) and not math.isclose(value, point.value, rel_tol=1e-12):
                    return False
            if not missing and entry.end <= whole.length:
                complete = entry.end
        # People may have added metrics of their own. Each of ours has a slash, but so may theirs.
        if any(key in keys or key.startswith(("train/", "val/")) or (sent and "/" in key) for key, _, _ in remote):
            return False
        self._set_tag(run, COMPLETE_TAG, str(complete))
        self._announce(run, whole)
        return True

    def send(self, run: MlflowRun) -> None:
        """Send `run` the points that it lacks. `can_continue` must have agreed."""
        sent = _sent(run) or Prefix()
        # The checksum is taken before the lines are parsed, so a log that is cut at any time after fails to match it.
        if (whole := sent.extended(self._path)) != sent:
            self._announce(run, whole)
        self._tried = max(self._tried, _complete(run))
        for points, end in self._batches(whole.length):
            named = [(f"the metric {point.key}", point) for point in points]
            taken = self._refusals.attempt_batch(named, lambda some: self._store.log_points(run.id, some))
            if taken and _complete(run) == self._tried:
                self._set_tag(run, COMPLETE_TAG, str(end))
            self._tried = end

    def _batches(self, length: int) -> Iterator[tuple[list[Point], int]]:
        points: list[Point] = []
        end = self._tried
        for entry in read_metrics(self._path, self._tried):
            if entry.end > length:
                break
            points += _points(entry)
            end = entry.end
            if len(points) >= BATCH:
                yield points, end
                points = []
        if points:
            yield points, end

    def _announce(self, run: MlflowRun, prefix: Prefix) -> None:
        self._set_tag(run, SENT_TAG, f"{prefix.length}:{prefix.checksum:08x}")

    def _set_tag(self, run: MlflowRun, key: str, value: str) -> None:
        if run.tags.get(key) != value:
            self._store.set_tags(run, [(key, value)])


def _points(entry: Entry) -> list[Point]:
    return [Point(key_for(key), value, round(entry.time * 1000), entry.step) for key, value in entry.metrics.items()]


def _sent(run: MlflowRun) -> Prefix | None:
    match = re.fullmatch(r"(\d+):([0-9a-f]{8})", run.tags.get(SENT_TAG, ""))
    return Prefix(int(match[1]), int(match[2], 16)) if match else None


def _complete(run: MlflowRun) -> int:
    text = run.tags.get(COMPLETE_TAG, "")
    return int(text) if text.isdecimal() else 0
