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

from runner.store.atomic import WriteError


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    metrics: dict[str, float]
    end: int
    """The offset of the next line."""


def read(path: Path, offset: int = 0) -> Iterator[Entry]:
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
                figures = json.loads(line)
                step, moment = int(figures.pop("step")), float(figures.pop("time"))
                yield Entry(step, moment, {key: float(value) for key, value in figures.items()}, offset)
            except (ValueError, TypeError, KeyError, AttributeError):
                continue


def latest(path: Path, key: str) -> tuple[int, float] | None:
    """The step and value of a metric's last record, if that is near the journal's end."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 200_000, 0))
        for line in reversed(file.readlines()):
            with suppress(ValueError, TypeError, KeyError):
                figures = json.loads(line)
                return int(figures["step"]), float(figures[key])
    return None


def append_from_outside(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Add what the journal lacks of these, without the run's lock: one write to a file's end needs none."""
    present = {key for entry in read(path) if entry.step == step for key in entry.metrics}
    if new := {key: value for key, value in metrics.items() if key not in present}:
        with path.open("a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if is_torn else b"") + _line(step, new))


def _line(step: int, metrics: Mapping[str, float]) -> bytes:
    if not math.isfinite(sum(metrics.values())):  # JSON has no NaN
        values = {key: value if math.isfinite(value) else str(value) for key, value in metrics.items()}
        return (json.dumps({"step": step, "time": round(time.time(), 3), **values}) + "\n").encode()
    return _form(tuple(metrics)) % (step, time.time(), *map(float, metrics.values()))


@functools.lru_cache(64)
def _form(keys: tuple[str, ...]) -> bytes:
    """Filling this in takes half the time of `json.dumps`. Times get few digits, since printing all is the cost."""
    fields = [f"{json.dumps(key).replace('%', '%%')}: {'%.6g' if key.startswith('time/') else '%r'}" for key in keys]
    return ("{" + ", ".join(['"step": %d', '"time": %.3f', *fields]) + "}\n").encode()


class Journal:
    """Appends each step of each metric once: for a step that is redone after a crash, the first record stands."""

    def __init__(self, path: Path, offset: int) -> None:
        """`offset` is the journal's length when the checkpoint that training starts from was saved."""
        self._path = path
        self._last: dict[str, int] = {}
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._drop_torn_line()
        for entry in read(path, offset):
            self._last.update({key: max(entry.step, self._last.get(key, 0)) for key in entry.metrics})

    def has(self, key: str, step: int) -> bool:
        return self._last.get(key, -1) >= step

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        last = self._last
        new = {key: value for key, value in metrics.items() if last.get(key, -1) < step}
        if not new:
            return
        line = _line(step, new)
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError as error:
            raise WriteError(error.errno, error.strerror, str(self._path)) from error
        self._last.update(dict.fromkeys(new, step))

    def sync(self) -> None:
        os.fsync(self._file)

    def length(self) -> int:
        return os.fstat(self._file).st_size

    def close(self) -> None:
        os.close(self._file)

    def _drop_torn_line(self) -> None:
        end = size = os.fstat(self._file).st_size
        while end:
            start = max(end - 65536, 0)
            newline = os.pread(self._file, end - start, start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        if end < size:
            os.ftruncate(self._file, end)
