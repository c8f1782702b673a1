"""Score resamples of a split. They depend only on their number and on the split's size, so models are paired."""

import logging
import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from runner.analysis.scored import Scored
from runner.errors import InputError
from runner.system.heartbeat import counted
from runner.vision.metrics.coco_matching import CocoMatches

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]
RESAMPLES = 1000
LEVEL = 0.95
_CELLS = 10**7  # of the table of weights
_PATIENCE = 20.0  # seconds, beyond which the wait is announced


def resampled(scored: Scored, metric: str, count: int = RESAMPLES, alone: bool = False) -> dict[str, Floats]:
    """The `metric` of `scored` on `count` resamples, and whichever other scores come at little further cost.

    A head's metric comes with the head's other scores, unless it is wanted `alone`. A score is NaN for a resample on
    which it is not defined.
    """
    scored.value(metric)
    if len(scored.records) < 2:
        raise InputError(f"The {scored.split} split has one sample, which gives no interval.")
    is_coco = metric in ("map", "map50", "map75") or metric.startswith(("ap/", "ap50/"))
    if scored.kind == "boxes" and not scored.has_own_score and is_coco:
        return _of_matches(scored, count)
    if head := scored.weighted.get(metric):
        names = [metric] if alone else [name for name, one in scored.weighted.items() if one is head]
        blocks = list(map(head.prepare(names), _weights(len(scored.records), count)))
        return {name: np.concatenate([block[name] for block in blocks]) for name in names}
    if own := scored.of_heads.get(metric):
        scores = {name: scored.scores[name] for name, score in scored.of_heads.items() if score == own}
        return _of_records(replace(scored, score=own, scores=scores), count)
    return _of_records(scored, count)


def interval(values: Floats, samples: int, observed: float | None = None) -> tuple[float, float]:
    """The 95% interval from the `values` of resamples of this many `samples`. It is NaN if most have no value.

    It is the percentile interval, widened for a small split as Student's t would (Hesterberg, 2015).
    Given the split's own `observed` score, it is corrected for bias (Efron, 1981): AP is too high on few images, and
    higher still on their resamples. In a difference of two models that bias cancels.
    """
    if 2 * len(finite := values[np.isfinite(values)]) <= len(values):
        return math.nan, math.nan
    reach, shift = math.sqrt(samples / (samples - 1)) * stats.t.ppf((1 + LEVEL) / 2, samples - 1), 0.0
    if observed is not None and math.isfinite(observed):
        below = np.where(np.isclose(finite, observed, rtol=1e-9, atol=0), 0.5, finite < observed).mean()
        shift = 2 * stats.norm.ppf(np.clip(below, 0.05, 0.95))
    low, high = np.quantile(finite, stats.norm.cdf([shift - reach, shift + reach])).tolist()
    return low, high


def _weights(size: int, count: int) -> Iterator[NDArray[np.int64]]:
    """How often each of `size` samples is drawn, (samples, resamples), for `count` resamples in a few blocks."""
    generator, block = np.random.default_rng(0), max(_CELLS // size, 1)
    for start in range(0, count, block):
        draws = generator.integers(size, size=(min(block, count - start), size))
        yield np.array([np.bincount(draw, minlength=size) for draw in draws]).T


def _of_matches(scored: Scored, count: int) -> dict[str, Floats]:
    matches = CocoMatches.of(scored.records, scored.classes)
    aps = np.concatenate([matches.weighted_aps(weights) for weights in _weights(len(scored.records), count)], axis=2)
    by_class = {"": aps.mean(0), "50": aps[0], "75": aps[5]}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a resample with no object at all
        found = {f"map{iou}": np.nanmean(values, 0) for iou, values in by_class.items()}
    for iou in ("", "50"):
        found |= {f"ap{iou}/{name}": values for name, values in zip(scored.classes, by_class[iou], strict=True)}
    return {name: values for name, values in found.items() if name in scored.scores}


def _of_records(scored: Scored, count: int) -> dict[str, Floats]:
    rows: list[Mapping[str, float]] = []
    size, began = len(scored.records), time.monotonic()
    columns = (column for block in _weights(size, count) for column in block.T)
    for weights in counted(columns, "Resampling", "resamples", count):
        rows.append(_score(scored, np.repeat(np.arange(size), weights).tolist()))
        if len(rows) == 5 and (seconds := (time.monotonic() - began) * count / 5) > _PATIENCE:
            log.info("Scoring %d resamples takes about %.0f s. --resamples sets their number.", count, seconds)
    return {name: np.array([row.get(name, math.nan) for row in rows], np.float64) for name in scored.scores}


def _score(scored: Scored, indices: Sequence[int]) -> Mapping[str, float]:
    try:
        return scored.score([scored.records[index] for index in indices])
    except (ArithmeticError, ValueError):  # as for an AUC, where a resample has only one class
        return {}
