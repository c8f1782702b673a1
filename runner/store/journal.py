"""metrics.jsonl: one line of figures for each moment at which some were recorded."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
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


class Journal:
    """Appends each step of each metric once: for a step that is redone after a crash, the first record stands."""

    def __init__(self, path: Path, offset: int) -> None:
        """`offset` is the journal's length when the checkpoint that training starts from was saved."""
        self._path = path
        self._last: dict[str, int] = {}
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._drop_torn_line()
        for entry in read(path, offset):
            self._last.update(dict.fromkeys(entry.metrics, entry.step))

    def has(self, key: str, step: int) -> bool:
        return self._last.get(key, -1) >= step

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity, so they are written as text.
        new = {key: v if math.isfinite(v) else str(v) for key, v in metrics.items() if not self.has(key, step)}
        if not new:
            return
        line = (json.dumps({"step": step, "time": round(time.time(), 3), **new}) + "\n").encode()
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError as error:
            raise WriteError(error.errno, error.strerror, str(self._path)) from error
        self._last.update(dict.fromkeys(new, step))

    def sync(self) -> int:
        """Make the journal durable, and return its length."""
        os.fsync(self._file)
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
