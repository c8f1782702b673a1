"""metrics.jsonl: one line of figures for each moment at which some were recorded."""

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
    step: int
    time: float
    metrics: dict[str, float]
    end: int
    """The offset of the next line."""


def read_metrics(path: Path, offset: int = 0) -> Iterator[Entry]:
    """The whole lines from `offset` on. An offset that is no line's start, as after a power cut, reads them all."""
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
    """The step and value of a metric's last record, if that is near the journal's end."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 200_000, 0))
        for line in reversed(file.readlines()):
            with suppress(ValueError, TypeError, KeyError):
                fields = json.loads(line)
                return int(fields["step"]), float(fields[key])
    return None


def append_without_lock(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Add what the journal lacks of these, without the run's lock: one write to a file's end needs none."""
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
    """Filling this in takes half as long as `json.dumps`. Printing digits is the cost, so times get only six."""
    fields = [("step", "%d"), ("time", "%.3f"), *((f"train/{n}", "%r") for n in names), *((t, "%.6g") for t in times)]
    return ("{" + ", ".join(f"{json.dumps(key).replace('%', '%%')}: {spec}" for key, spec in fields) + "}\n").encode()


class MetricsLog:
    """Appends each step of each metric once: for a step that is redone after a crash, the first record stands."""

    def __init__(self, path: Path, offset: int) -> None:
        """`offset` is the journal's length when the checkpoint that training starts from was saved."""
        self._path = path
        self._last: dict[str, int] = {}
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._drop_partial_line()
        for entry in read_metrics(path, offset):
            self._last.update({key: max(entry.step, self._last.get(key, 0)) for key in entry.metrics})
        self._last_step_at_open = max(self._last.values(), default=-1)  # steps up to it may be in the log already

    def has(self, key: str, step: int) -> bool:
        return self._last.get(key, -1) >= step

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        if new := {key: value for key, value in metrics.items() if not self.has(key, step)}:
            self._write(_line(step, new))
            self._last.update(dict.fromkeys(new, step))

    def append_step(self, step: int, metrics: Mapping[str, float], times: Mapping[str, float]) -> None:
        """A training step's metrics, as `train/…`. It is quicker than `append`, and is called once for a step."""
        if step > self._last_step_at_open and math.isfinite(sum(metrics.values())):
            self._write(
                _line_template(tuple(metrics), tuple(times)) % (step, time.time(), *metrics.values(), *times.values())
            )
        else:
            self.append(step, {f"train/{name}": value for name, value in metrics.items()} | dict(times))

    def sync(self) -> None:
        os.fsync(self._file)

    def length(self) -> int:
        return os.fstat(self._file).st_size

    def close(self) -> None:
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
