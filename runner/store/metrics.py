"""Read and append to the metrics log, metrics.jsonl. Each line holds a step, a time and some metrics."""

import functools
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.system.atomic import WriteError


@dataclass(frozen=True)
class Entry:
    """One line of the metrics log. `time` is in seconds since the Unix epoch."""

    step: int
    time: float
    metrics: dict[str, float]
    end: int
    """The byte offset of the next line."""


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
                yield Entry(step, timestamp, {key: float(value) for key, value in fields.items()}, offset)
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


def append_without_lock(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Append those `metrics` that the log at `path` does not have yet for `step`.

    This is for processes that do not hold the run's lock. A single write to the end of a file needs none.
    """
    present = {key for entry in read_metrics(path) if entry.step == step for key in entry.metrics}
    if new := {key: value for key, value in metrics.items() if key not in present}:
        with path.open("a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            ends_mid_line = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if ends_mid_line else b"") + _line(step, new))


def _line(step: int, metrics: Mapping[str, float]) -> bytes:
    values = {key: value if math.isfinite(value) else str(value) for key, value in metrics.items()}  # JSON has no NaN
    return (json.dumps({"step": step, "time": round(time.time(), 3), **values}) + "\n").encode()


@functools.lru_cache(64)
def _line_template(names: tuple[str, ...], times: tuple[str, ...]) -> bytes:
    """A `%` template for a step's line. Filling it in takes half as long as `json.dumps`.

    Printing digits is the main cost, so timings get only six.
    """
    fields = [("step", "%d"), ("time", "%.3f"), *((f"train/{n}", "%r") for n in names), *((t, "%.6g") for t in times)]
    return ("{" + ", ".join(f"{json.dumps(key).replace('%', '%%')}: {spec}" for key, spec in fields) + "}\n").encode()


class MetricsLog:
    """The writer of a run's metrics log. It records each step of each metric once.

    For a step that is redone after a crash, the first record stands. To know those steps, it reads the log at `path`
    from `offset`, which is the log's length in bytes when the checkpoint being resumed was saved.
    """

    def __init__(self, path: Path, offset: int) -> None:
        self._path = path
        self._last: dict[str, int] = {}
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._drop_partial_line()
        for entry in read_metrics(path, offset):
            self._last.update({key: max(entry.step, self._last.get(key, 0)) for key in entry.metrics})
        self._last_step_at_open = max(self._last.values(), default=-1)  # steps up to it may be in the log already

    def has(self, key: str, step: int) -> bool:
        """Whether the metric `key` has been logged at `step` or later. Steps from `append_step` may not count."""
        return self._last.get(key, -1) >= step

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log those `metrics` that have not been logged at `step` or later."""
        if new := {key: value for key, value in metrics.items() if not self.has(key, step)}:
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
        os.fsync(self._file)

    def length(self) -> int:
        """The log's size in bytes. A checkpoint stores it as the `offset` to resume with."""
        return os.fstat(self._file).st_size

    def close(self) -> None:
        """Close the file, without flushing it to the disk."""
        os.close(self._file)

    def _write(self, line: bytes) -> None:
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError as error:
            raise WriteError(error.errno, error.strerror, str(self._path)) from error

    def _drop_partial_line(self) -> None:
        end = size = os.fstat(self._file).st_size
        while end:
            start = max(end - 65536, 0)
            newline = os.pread(self._file, end - start, start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        if end < size:
            os.ftruncate(self._file, end)
