"""Read and append to the metrics log, metrics.jsonl. Each line holds a step, a time and some metrics."""

import errno
import fcntl
import functools
import json
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from runner.system.atomic import WriteError, flush_to_disk

LOCK_SECONDS = 60.0
"""How long a writer waits for another. Each holds the log's lock for the length of one write."""
_NO_SCORES = ("train/", "time/", "system/", "weights/", "gradients/")


@dataclass(frozen=True)
class Entry:
    """One line of the metrics log. `time` is in seconds since the Unix epoch."""

    step: int
    time: float
    metrics: dict[str, float]
    end: int
    """The byte offset of the next line."""
    start: int
    """The byte offset of this line."""


def read_metrics(path: Path, offset: int = 0) -> Iterator[Entry]:
    """Yield the complete lines of the metrics log at `path`, from byte `offset` on. Malformed lines are skipped.

    If `offset` is not the start of a line, as can happen after a power cut, the whole log is read.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(max(offset - 1, 0))
        if offset and file.read(1) != b"\n":
            offset = file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                fields = json.loads(line)
                step, timestamp = int(fields.pop("step")), float(fields.pop("time"))
                yield Entry(
                    step, timestamp, {key: float(value) for key, value in fields.items()}, offset, offset - len(line)
                )
            except (ValueError, TypeError, KeyError, AttributeError):
                continue


def latest_value(path: Path, key: str) -> tuple[int, float] | None:
    """The step and value at which the metric `key` was last logged. Only the last 200 kB of `path` are read."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 200_000, 0))
        for line in reversed(file.readlines()):
            with suppress(ValueError, TypeError, KeyError):
                fields = json.loads(line)
                return int(fields["step"]), float(fields[key])
    return None


def append_evaluation(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Append those `metrics` that the log at `path` does not have yet for `step`, while the run may be training."""
    present: set[str] = set()
    end = 0
    for entry in read_metrics(path):  # this can take seconds, so only what arrives meanwhile is read under the lock
        present.update(entry.metrics if entry.step == step else ())
        end = entry.end
    with path.open("a+b", buffering=0) as file, _locked(file.fileno(), path):
        present |= {key for entry in read_metrics(path, end) if entry.step == step for key in entry.metrics}
        if new := {key: value for key, value in metrics.items() if key not in present}:
            _drop_partial_line(file.fileno())
            _append(file.fileno(), _line(step, new))


@contextmanager
def _locked(file: int, path: Path) -> Iterator[None]:
    """Lock the log for one write. On NFS, appends from two processes would otherwise overwrite each other."""
    deadline = None
    try:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > (deadline := deadline or time.monotonic() + LOCK_SECONDS):
                    raise OSError(errno.EAGAIN, f"another process has held its lock for {LOCK_SECONDS:.0f} s") from None
                time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from error


def _append(file: int, lines: bytes) -> None:
    """A line that a full disk cuts short is taken back, since the next would be joined to it and be lost."""
    try:
        while lines:
            lines = lines[os.write(file, lines) :]
    except OSError:
        _drop_partial_line(file)
        raise


def _drop_partial_line(file: int) -> None:
    end = size = os.fstat(file).st_size
    while end:
        start = max(end - 65536, 0)
        newline = os.pread(file, end - start, start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        os.ftruncate(file, end)


def _same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


def _line(step: int, metrics: Mapping[str, float], at: float | None = None) -> bytes:
    values = {key: value if math.isfinite(value) else str(value) for key, value in metrics.items()}  # JSON has no NaN
    return (json.dumps({"step": step, "time": at or round(time.time(), 3), **values}) + "\n").encode()


@functools.lru_cache(64)
def _line_template(names: tuple[str, ...], times: tuple[str, ...]) -> bytes:
    """A `%` template for a step's line. Filling it in takes half as long as `json.dumps`.

    Printing digits is the main cost, so timings get only six.
    """
    fields = [("step", "%d"), ("time", "%.3f"), *((f"train/{n}", "%r") for n in names), *((t, "%.6g") for t in times)]
    return ("{" + ", ".join(f"{json.dumps(key).replace('%', '%%')}: {spec}" for key, spec in fields) + "}\n").encode()


class MetricsLog:
    """The writer of a run's metrics log at `path`. It records each step of each metric once.

    After a crash, the log may run ahead of the checkpoint of `step` that training goes on from. Those lines lie behind
    `offset`, which that checkpoint holds. They stand as long as the redone steps agree with them.
    """

    def __init__(self, path: Path, offset: int, step: int) -> None:
        self._path, self._offset = path, offset
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._threads = threading.Lock()  # a large checkpoint's scores are logged by the thread that writes it
        with _locked(self._file, path):
            _drop_partial_line(self._file)
        self.confirmed = step
        """The last step up to which the log is known to belong to the weights."""
        self._unconfirmed: list[tuple[int, Mapping[str, float]]] = []  # logged since then, in case of a withdrawal
        self._read_ahead()

    def _read_ahead(self) -> None:
        self._last: dict[str, int] = {}
        self._ahead: dict[int, dict[str, float]] = {}
        for entry in read_metrics(self._path, self._offset):
            self._last.update({key: max(entry.step, self._last.get(key, 0)) for key in entry.metrics})
            if entry.step > self.confirmed:
                self._ahead.setdefault(entry.step, {}).update(entry.metrics)
        self._last_step_at_open = max(self._last.values(), default=-1)  # steps up to it may be in the log already

    def reaches(self, step: int) -> bool:
        """Whether an earlier launch logged `step` or a later one, past the checkpoint that this launch began at."""
        return bool(self._ahead) and step <= self._last_step_at_open

    def confirm(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Hold the `metrics` of a redone `step` against those in the log. Returns False if any differs."""
        logged = self._ahead.get(step, {})
        shared = logged.keys() & metrics.keys()
        if not all(_same(logged[key], metrics[key]) for key in shared):
            return False
        if shared:
            self.confirmed, self._unconfirmed = step, []
        return True

    def withdraw(self, step: int, scores_too: bool = False) -> None:
        """Remove the lines of the steps after `step`, and with `scores_too` the evaluations of `step` itself."""

        def stands(entry: Entry) -> bool:
            is_evaluation = not any(key.startswith(_NO_SCORES) for key in entry.metrics)
            return entry.step < step or (entry.step == step and not (scores_too and is_evaluation))

        with self._threads, _locked(self._file, self._path):
            cut, kept = None, []
            for entry in read_metrics(self._path, self._offset):
                if cut is None and not stands(entry):
                    cut = entry.start
                elif cut is not None and stands(entry):  # such as a `runner eval` of earlier weights
                    kept.append(_line(entry.step, entry.metrics, entry.time))
            if cut is not None:
                os.ftruncate(self._file, cut)
                _append(self._file, b"".join(kept))
                self._offset = min(self._offset, cut)
        unconfirmed, self._unconfirmed, self.confirmed = self._unconfirmed, [], step
        self._read_ahead()
        for at, metrics in unconfirmed:
            self.append(at, metrics)

    def has(self, key: str, step: int) -> bool:
        """Whether the metric `key` has been logged at `step` or later. Steps from `append_step` may not count."""
        return self._last.get(key, -1) >= step

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log those `metrics` that have not been logged at `step` or later."""
        new = {key: value for key, value in metrics.items() if not self.has(key, step)}
        if step > self.confirmed and self.reaches(step):
            self._unconfirmed.append((step, metrics))
        if new:
            self._write(_line(step, new))
            self._last.update(dict.fromkeys(new, step))

    def append_step(self, step: int, metrics: Mapping[str, float], times: Mapping[str, float]) -> None:
        """Log the `metrics` of the training `step` as `train/<name>`, and its `times` under their own names.

        This is faster than `append`, because it does not remember what it wrote. Call it at most once for a step.
        """
        if step > self._last_step_at_open and math.isfinite(sum(metrics.values())):
            self._write(
                _line_template(tuple(metrics), tuple(times)) % (step, time.time(), *metrics.values(), *times.values())
            )
        else:
            self.append(step, {f"train/{name}": value for name, value in metrics.items()} | dict(times))

    def sync(self) -> None:
        """Flush the log to the disk, so that it survives a power cut."""
        try:
            flush_to_disk(self._file)
        except OSError as error:
            raise WriteError(error.errno, error.strerror, str(self._path)) from error

    def offset_after(self, step: int) -> int:
        """The `offset` for a checkpoint of `step` to hold. That step's scores and all later steps lie behind it."""
        return self._offset if self.reaches(step) else os.fstat(self._file).st_size

    def is_in_place(self) -> bool:
        """Whether the open file is still the one at the log's path. It is not once the run is moved or removed."""
        try:
            return os.path.samestat(os.fstat(self._file), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def close(self) -> None:
        """Close the file, without flushing it to the disk."""
        os.close(self._file)

    def _write(self, line: bytes) -> None:
        with self._threads, _locked(self._file, self._path):
            _append(self._file, line)
