"""Read curves from metrics logs for `runner plot`. They are downsampled as they are read, so memory is bounded."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from runner.errors import InputError, suggest
from runner.store.directory import RunDirectory
from runner.store.metrics import read_metrics

MAX_BUCKETS = 1000
MAX_METRICS = 24

Point = tuple[int, float]
"""A step and a value."""


@dataclass
class Curve:
    """One metric over the steps, downsampled. Each bucket of steps keeps its minimum and maximum, so spikes survive."""

    _width: int = 1
    _buckets: dict[int, list[Point]] = field(default_factory=dict)
    _ends: list[Point] = field(default_factory=list)

    def add(self, step: int, value: float) -> None:
        """Add the metric's `value` at `step`. The buckets double in width when there are too many."""
        self._ends[1:] = [(step, value)]  # the first and the last point are always kept
        self._add_to_bucket((step, value))
        while len(self._buckets) > MAX_BUCKETS:
            points, self._buckets, self._width = self.points(), {}, self._width * 2
            for point in points:
                self._add_to_bucket(point)

    def points(self) -> list[Point]:
        """The points that were kept, in order of step."""
        return sorted({*self._ends, *(point for bucket in self._buckets.values() for point in bucket)})

    def _add_to_bucket(self, point: Point) -> None:
        bucket = self._buckets.setdefault(point[0] // self._width, [point, point])
        if point[1] < bucket[0][1]:
            bucket[0] = point
        elif point[1] > bucket[1][1]:
            bucket[1] = point


def read(directories: Sequence[RunDirectory], wanted: Sequence[str]) -> dict[str, dict[RunDirectory, Curve]]:
    """Read the `wanted` curves of the runs in `directories`, by metric and then by run.

    `wanted` holds names, with or without their `train/` or `val/`, or patterns with `*`. If it is empty, the training
    loss and each run's validation metric are read. Values that are not finite are left out.
    """
    names = wanted or ["train/loss", *(f"val/{d.read().config['eval']['metric']}" for d in directories)]
    chosen: dict[str, bool] = {}
    curves: dict[str, dict[RunDirectory, Curve]] = {}
    for directory in directories:
        of_run: dict[str, Curve] = {}
        for entry in read_metrics(directory.metrics_file):
            for key, value in entry.metrics.items():
                if key not in chosen:
                    chosen[key] = any(_matches(key, name) for name in names)
                if chosen[key] and math.isfinite(value):
                    (of_run.get(key) or of_run.setdefault(key, Curve())).add(entry.step, value)
            if len(of_run) > MAX_METRICS:
                raise InputError(f"More than {MAX_METRICS} metrics fit --metric. Narrow it.")
        for key, curve in of_run.items():
            curves.setdefault(key, {})[directory] = curve
    for name in wanted:
        if not any(_matches(key, name) for key in curves):
            raise InputError(f"No finite point of {name} has been recorded. {suggest(name, chosen.keys() - {name})}")
    if not curves:
        raise InputError("No loss or score has been recorded yet, so there is nothing to plot.")
    return dict(sorted(curves.items(), key=lambda item: [not _matches(item[0], name) for name in names]))


def _matches(key: str, name: str) -> bool:
    return name in (key, re.sub("^(train|val)/", "", key)) or ("*" in name and fnmatchcase(key, name))
