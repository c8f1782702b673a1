"""Is B really better than A? A paired bootstrap over the samples, and over the seeds where there are several."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from scipy import stats

from runner.analysis import bootstrap
from runner.analysis.scored import Record, Scored
from runner.errors import InputError

log = logging.getLogger(__name__)

FEW_SAMPLES = 30
FEW_OF_A_CLASS = 5  # samples, below which a class gets no interval


@dataclass(frozen=True)
class Difference:
    """A score of A and of B, with a 95% `interval` of B minus A. `sign` is 1 if higher is better, and else -1."""

    a: float
    b: float
    interval: tuple[float, float]
    sign: int = 1

    @property
    def better(self) -> str | None:
        """`a` or `b`, or None if the interval holds 0."""
        low, high = sorted(self.sign * end for end in self.interval)
        return "b" if low > 0 else "a" if high < 0 else None

    def to_json(self) -> dict[str, Any]:
        """The `values`, their `difference`, its `interval`, and which is `better`."""
        found = {"values": [self.a, self.b], "difference": self.b - self.a, "interval": list(self.interval)}
        return found | {"better": self.better}


def compare(a: Sequence[Scored], b: Sequence[Scored], metric: str | None, count: int) -> dict[str, Any]:
    """Compare the first of `b` with the first of `a` on `count` resamples. Returns what `compare --json` prints.

    Any further ones are other seeds of the same configs. All must be `paired`. The default `metric` is A's.
    """
    metric, size = metric or a[0].metric, len(a[0].records)
    sign = -1 if metric in a[0].lower_is_better else 1
    of_a, of_b = ([bootstrap.resampled(one, metric, count, alone=True) for one in side] for side in (a, b))

    shown_in = Counter(name for record in a[0].records for name in _classes_of(record)) if a[0].classes else Counter()

    def difference(name: str) -> Difference:
        ends = bootstrap.interval(of_b[0][name] - of_a[0][name], size)
        if name != metric and shown_in[name.partition("/")[2]] < FEW_OF_A_CLASS:
            ends = math.nan, math.nan
        return Difference(a[0].scores[name], b[0].scores[name], ends, sign if name == metric else 1)

    whole = difference(metric)
    if not all(map(math.isfinite, (*whole.interval, whole.a, whole.b))):
        raise InputError(f"{metric} is not a number on most resamples of the split. Choose another --metric.")
    prefix = {"boxes": "ap50/" if metric == "map50" else "ap/", "classes": "recall/"}.get(a[0].kind)
    by_class = {name: f"{prefix}{name}" for name in a[0].classes}
    classes = {name: difference(key).to_json() for name, key in by_class.items() if key in of_a[0] and key in of_b[0]}
    seeds = None
    if len(a) > 1 and len(b) > 1:
        means = [np.mean([one[metric] for one in side], 0) for side in (of_a, of_b)]
        values = [[one.value(metric) for one in side] for side in (a, b)]
        seeds = _over_seeds(values[0], values[1], float(np.nanvar(means[1] - means[0])), sign)
    if size < FEW_SAMPLES:
        log.warning("With only %d samples, the interval itself is uncertain, and likely too narrow.", size)
    return {
        "a": a[0].about(),
        "b": b[0].about(),
        "split": a[0].split,
        "metric": metric,
        "samples": size,
        "resamples": count,
        **whole.to_json(),
        "verdict": _verdict(whole, seeds, (len(a), len(b))),
        "classes": classes,
        "seeds": seeds and seeds.to_json() | {"runs": [[one.about()["id"] for one in side] for side in (a, b)]},
    }


def paired(first: Scored, other: Scored) -> Scored:
    """`other`, with its records ordered like those of `first`. Raises `InputError` unless the samples are the same."""
    if first.kind == other.kind != "other":
        ours, theirs = ([_identity(record) for record in one.records] for one in (first, other))
        if sorted(ours) == sorted(theirs):
            order, places = (sorted(range(len(ours)), key=keys.__getitem__) for keys in (theirs, ours))
            return replace(other, records=[other.records[row] for _, row in sorted(zip(places, order, strict=True))])
    elif first.kind == other.kind and len(first.records) == len(other.records):
        same = {key for key, value in first.samples.items() if value is not None and value == other.samples[key]}
        keys_differ = "keys" not in same and first.samples["keys"] and other.samples["keys"]
        if "content" in same or (same and not keys_differ):
            return other
    raise InputError(
        f"{first.name} and {other.name} do not have the same samples and labels in {first.split} "
        f"({len(first.records)} and {len(other.records)} samples). Give both the same data, as with -m data/root=PATH."
    )


def _classes_of(record: Record) -> set[str]:
    return set(record["truth"]["labels"]) if isinstance(record["truth"], dict) else {record["truth"]}


def _identity(record: Record) -> str:
    truth = record["truth"]
    if isinstance(truth, dict):  # formats round the corners differently
        corners = [list(map(round, box)) for box in truth["boxes"]]
        truth = sorted(zip(truth["labels"], truth["crowd"], truth["difficult"], corners, strict=True))
    return repr((PurePosixPath(record["image"]).name, truth))


def _over_seeds(a: Sequence[float], b: Sequence[float], sample_variance: float, sign: int) -> Difference:
    """Welch's interval of the two means, with the variance from the choice of samples added to that of the seeds."""
    parts = [statistics.variance(values) / len(values) for values in (a, b)]
    variance = sample_variance + sum(parts)
    spread = sum(part**2 / (len(values) - 1) for part, values in zip(parts, (a, b), strict=True))
    margin = math.sqrt(variance) * float(
        stats.t.ppf((1 + bootstrap.LEVEL) / 2, variance**2 / spread if spread else math.inf)
    )
    first, second = statistics.fmean(a), statistics.fmean(b)
    return Difference(first, second, (second - first - margin, second - first + margin), sign)


def _verdict(whole: Difference, seeds: Difference | None, counts: tuple[int, int]) -> str:
    if whole.better:
        text = f"{whole.better.upper()} is better on this split, by more than the choice of samples explains."
    elif whole.interval == (0, 0):
        text = "A and B score the same on every resample of this split."
    else:
        text = "Neither is clearly better on this split: the difference may come from the choice of samples."
    if seeds is None:
        return f"{text} The interval covers the choice of samples, not the seed."
    found = f"{seeds.better.upper()}'s config is better" if seeds.better else "neither config is clearly better"
    return f"{text} Counting the seeds too ({counts[0]} and {counts[1]}), {found}."
