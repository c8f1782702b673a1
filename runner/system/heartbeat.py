"""Log a line now and then during long work, so that it shows signs of life in a log file as on a terminal."""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

log = logging.getLogger(__name__)

SECONDS = 10.0
Item = TypeVar("Item")


class Heartbeat:
    """Counts the `unit`s of the work that `title` names, towards their `total` if it is known.

    Work that ends within `SECONDS` logs nothing.
    """

    def __init__(self, title: str, unit: str, total: int | None = None) -> None:
        self.title, self.unit, self.total, self.done = title, unit, total, 0
        self._began = self._logged = time.monotonic()

    def add(self, count: int = 1) -> None:
        """Note that `count` more units are done, and log a line if one is due."""
        self.done += count
        if (now := time.monotonic()) < self._logged + SECONDS:
            return
        self._logged = now
        if self.total is None:
            log.info("%s: %d %s", self.title, self.done, self.unit)
        elif 0 < self.done < self.total:
            left = timedelta(seconds=round((now - self._began) / self.done * (self.total - self.done)))
            log.info("%s: %d/%d %s  ETA %s", self.title, self.done, self.total, self.unit, left)


def counted(items: Iterable[Item], title: str, unit: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, each of which is one `unit` of a `Heartbeat` with this `title` and `total`."""
    heartbeat = Heartbeat(title, unit, total)
    for item in items:
        yield item
        heartbeat.add()
