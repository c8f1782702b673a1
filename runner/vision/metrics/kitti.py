"""KITTI's scores of 2D and 3D boxes, by the rules of the benchmark's own evaluator, at 40 recall points."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import shapely

from runner.data.cuboids import keypoint_offsets, wrapped
from runner.data.formats.kitti import ALPHA, BOX_3D, CORNERS, DONT_CARE, OCCLUDED, SCORE, TRUNCATED, Objects
from runner.vision.metrics.box_matching import Flags, Floats

RECALL_POINTS = 40
ERRORS = "depth_error", "size_error", "angle_error"
MATCHING_IOU = 0.5  # of the 2D boxes, for those errors
NEIGHBOURS = {"car": "van", "pedestrian": "person_sitting"}  # finding one is neither right nor wrong
UNSCORED = "van", "truck", "tram", "misc", "person_sitting"


class Level(NamedTuple):
    """The objects that count at one difficulty."""

    height: int  # pixels, which their boxes exceed
    occluded: int  # at most
    truncated: float  # at most


LEVELS = {"easy": Level(40, 0, 0.15), "moderate": Level(25, 1, 0.3), "hard": Level(25, 2, 0.5)}


def kitti_scores(frames: Sequence[tuple[Objects, Objects]], classes: Sequence[str]) -> dict[str, float]:
    """Score `frames`, each its labels and its results, as fractions.

    Of the `classes`, those that the benchmark leaves out are not scored, unless there are no others. A class with no
    object at a level has no score there. `ap3d` and its like are means over the classes, at the moderate level.
    """
    by_class: dict[str, float] = {}
    errors: list[Floats] = []
    for name in [name for name in classes if name.lower() not in UNSCORED] or classes:
        seen = [ClassFrame.of(truth, found, name.lower()) for truth, found in frames]
        by_class |= dict(_class_scores(seen, name))
        errors += [frame.errors() for frame in seen]
    means = {}
    for kind in "ap3d", "ap3d_loose", "apbev", "apbev_loose", "ap2d", "aos":
        values = [value for key, value in by_class.items() if key.startswith(f"{kind}/") and key.endswith("/moderate")]
        means[kind] = float(np.mean(values or 0))
    matched = np.concatenate([np.zeros((0, len(ERRORS))), *errors])
    means |= dict(zip(ERRORS, matched.mean(0).tolist() if len(matched) else [math.nan] * len(ERRORS), strict=True))
    return means | {"matched": len(matched)} | dict(sorted(by_class.items()))


@dataclass(frozen=True)
class ClassFrame:
    """One frame, as it concerns one class."""

    truth: Floats  # the rows of the class and of its neighbour
    is_own: Flags
    found: Floats
    found_is_own: Flags
    overlaps: dict[str, Floats]  # (truth, found), by kind
    in_dont_care: Floats  # (found,), the greatest share of each box that lies in one such region

    @classmethod
    def of(cls, truth: Objects, found: Objects, name: str) -> Self:
        """The rows of `truth` and of what was `found` that matter to the class `name`."""
        types, found_types = (np.array([one.lower() for one in side.types], np.str_) for side in (truth, found))
        relevant = np.isin(types, [name, NEIGHBOURS.get(name, name)])
        # The evaluator lets a detection that is too small excuse an object, whatever class it names.
        taking_part = (found_types == name) | (_heights(found.rows) < LEVELS["easy"].height)
        rows, results = truth.rows[relevant], found.rows[taking_part]
        inside = _shared_area(truth.rows[types == DONT_CARE], results) / _areas(results).clip(min=1e-9)
        own = types[relevant] == name, found_types[taking_part] == name
        return cls(rows, own[0], results, own[1], _overlaps(rows, results), inside.max(0, initial=0))

    def counted(self, level: Level) -> Flags:
        """Which objects must be found at this `level`."""
        is_clear = (self.truth[:, OCCLUDED] <= level.occluded) & (self.truth[:, TRUNCATED] <= level.truncated)
        return np.asarray(self.is_own & is_clear & (_heights(self.truth) > level.height))

    def candidates(self, kind: str, least: float, level: Level) -> Iterator[tuple[int, list[int]]]:
        """Each object, with the detections that overlap it by more than `least`, in this `kind` and at this `level`."""
        close = (self.overlaps[kind] > least) & (self.found_is_own | self.too_small(level))
        return ((row, np.flatnonzero(close[row]).tolist()) for row in np.flatnonzero(close.any(1)).tolist())

    def too_small(self, level: Level) -> Flags:
        """Which detections are neither right nor wrong at this `level`."""
        return np.asarray(_heights(self.found) < level.height)

    def errors(self) -> Floats:
        """The errors of each moderate object's best detection by score, if it has one: (objects, 3)."""
        close = (self.overlaps["2d"] >= MATCHING_IOU) & self.found_is_own
        pairs = []
        for row in np.flatnonzero(self.counted(LEVELS["moderate"])):
            if close[row].any():
                pairs.append((row, best := np.where(close[row], self.found[:, SCORE], -np.inf).argmax()))
                close[:, best] = False
        rows, columns = np.array(pairs, np.int64).reshape(-1, 2).T
        wrong = self.found[columns, BOX_3D] - self.truth[rows, BOX_3D]
        return np.column_stack([abs(wrong[:, 5]), abs(wrong[:, :3]).mean(1), np.degrees(abs(wrapped(wrong[:, 6])))])


def _class_scores(frames: Sequence[ClassFrame], name: str) -> Iterator[tuple[str, float]]:
    strict, loose = (0.7, 0.5) if name.lower() == "car" else (0.5, 0.25)
    for title, level in LEVELS.items():
        if not (total := sum(int(frame.counted(level).sum()) for frame in frames)):
            continue
        for kind in "2d", "bev", "3d":
            for suffix, least in [("", strict)] if kind == "2d" else [("", strict), ("_loose", loose)]:
                thresholds = recall_thresholds(
                    [s for f in frames for s in true_positive_scores(f, kind, least, level)], total
                )
                right, wrong, similarity = sum(tally_frame(frame, kind, least, level, thresholds) for frame in frames)  # type: ignore[misc]
                yield f"ap{kind}{suffix}/{name}/{title}", average_over_recall(right / (right + wrong).clip(min=1))
                if kind == "2d":
                    yield f"aos/{name}/{title}", average_over_recall(similarity / (right + wrong).clip(min=1))


def true_positive_scores(frame: ClassFrame, kind: str, least: float, level: Level) -> Iterator[float]:
    """The scores of the true positives in `frame` at this `level`.

    Each object takes the best-scoring detection whose overlap of this `kind` is more than `least`.
    """
    counted, too_small, taken = frame.counted(level), frame.too_small(level), set()
    for row, columns in frame.candidates(kind, least, level):
        if free := [column for column in columns if column not in taken]:
            taken.add(best := max(free, key=lambda column: frame.found[column, SCORE]))
            if counted[row] and not too_small[best]:
                yield frame.found[best, SCORE]


def recall_thresholds(scores: Sequence[float], total: int) -> Floats:
    """Of the true positives' `scores`, those nearest each recall point.

    With a `total` of under 40 objects there are fewer, and the AP cannot reach 1.
    """
    chosen, wanted = [], 0.0
    for found, score in enumerate(sorted(scores, reverse=True), 1):
        if found == len(scores) or (found + 1) / total - wanted >= wanted - found / total:
            chosen.append(score)
            wanted += 1 / RECALL_POINTS
    return np.array(chosen)


def tally_frame(frame: ClassFrame, kind: str, least: float, level: Level, thresholds: Floats) -> Floats:
    """The true positives, the false ones and the summed similarity of orientation at each threshold: (3, thresholds).

    Each object takes the detection that overlaps it most, and one that is too small only if there is no other.
    `frame`, `kind`, `least` and `level` are as for `true_positive_scores`.
    """
    counted, too_small, each = frame.counted(level), frame.too_small(level), np.arange(len(thresholds))
    free, totals = frame.found[:, SCORE] >= thresholds[:, None], np.zeros((3, len(thresholds)))
    for row, columns in frame.candidates(kind, least, level):
        merits = np.where(too_small[columns], least / 2, frame.overlaps[kind][row, columns]) * free[:, columns]
        best, has_one = np.array(columns)[merits.argmax(1)], merits.any(1)
        free[each[has_one], best[has_one]] = False
        is_right = has_one & counted[row] & ~too_small[best]
        totals[0] += is_right
        totals[2] += is_right * (1 + np.cos(frame.truth[row, ALPHA] - frame.found[best, ALPHA])) / 2
    is_excused = too_small | ((frame.in_dont_care > least) & (kind == "2d"))  # such a region has no 3D box
    totals[1] = (free & frame.found_is_own & ~is_excused).sum(1)
    return totals


def average_over_recall(values: Floats) -> float:
    """The mean over the recall points from 1/40 on, of the best of `values` at that recall or a higher one."""
    return float(np.maximum.accumulate(values[::-1])[::-1][1 : RECALL_POINTS + 1].sum() / RECALL_POINTS)


def _overlaps(a: Floats, b: Floats) -> dict[str, Floats]:
    """The IoU of each row of `a` with each of `b`: in the image, from above, and in space."""

    def iou(shared: Floats, measure: Callable[[Floats], Floats]) -> Floats:
        return np.asarray(shared / (measure(a)[:, None] + measure(b) - shared).clip(min=1e-9))

    first, second = a[:, BOX_3D], b[:, BOX_3D]
    ground = np.zeros((len(a), len(b)))
    if ground.size:
        outlines = _footprints(first), _footprints(second)
        rows, columns = shapely.STRtree(outlines[1]).query(outlines[0])
        ground[rows, columns] = shapely.area(shapely.intersection(outlines[0][rows], outlines[1][columns]))
    bottom = np.minimum(first[:, None, 4], second[:, 4])
    top = np.maximum((first[:, 4] - first[:, 0])[:, None], second[:, 4] - second[:, 0])
    return {
        "2d": iou(_shared_area(a, b), _areas),
        "bev": iou(ground, lambda rows: rows[:, BOX_3D][:, 1:3].prod(1)),
        "3d": iou(ground * (bottom - top).clip(min=0), lambda rows: rows[:, BOX_3D][:, :3].prod(1)),
    }


def _footprints(boxes: Floats) -> Any:
    """Shapely's polygons. A row with no 3D box has dimensions of 0 or -1, and gets None."""
    corners = (boxes[:, None, 3:6] + keypoint_offsets(boxes[:, :3], boxes[:, 6]))[:, :4, ::2]
    polygons = shapely.polygons(corners)
    polygons[boxes[:, :3].min(1) <= 0] = None
    return polygons


def _shared_area(a: Floats, b: Floats) -> Floats:
    first, second = a[:, None, CORNERS], b[:, CORNERS]
    sides = np.minimum(first[..., 2:], second[:, 2:]) - np.maximum(first[..., :2], second[:, :2])
    return np.asarray(sides.clip(min=0).prod(2))


def _areas(rows: Floats) -> Floats:
    return np.asarray((rows[:, CORNERS][:, 2:] - rows[:, CORNERS][:, :2]).prod(1))


def _heights(rows: Floats) -> Floats:
    return np.asarray(abs(rows[:, CORNERS][:, 3] - rows[:, CORNERS][:, 1]))
