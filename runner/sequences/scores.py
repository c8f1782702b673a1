"""Score tracks as MOTChallenge's evaluator does: HOTA, CLEAR's MOTA, and IDF1."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from runner.data.formats.documents import as_number
from runner.data.formats.mot.rows import DISTRACTORS, PEDESTRIAN, Row, by_frame, ious
from runner.data.formats.mot.sequences import PERSON, class_names, names_file, sequence_info
from runner.errors import InputError, abridge
from runner.sequences.association import Overlaps
from runner.sequences.library import imported

log = logging.getLogger(__name__)

NAMES = {
    "hota": "HOTA",
    "idf1": "IDF1",
    "mota": "MOTA",
    "deta": "DetA",
    "assa": "AssA",
    "loca": "LocA",
    "idp": "IDP",
    "idr": "IDR",
    "motp": "MOTP",
    "precision": "CLR_Pr",
    "recall": "CLR_Re",
}
COUNTS = {
    "tp": "CLR_TP",
    "fp": "CLR_FP",
    "fn": "CLR_FN",
    "idsw": "IDSW",
    "frag": "Frag",
    "mt": "MT",
    "pt": "PT",
    "ml": "ML",
}
NON_MOTORISED_VEHICLE = 6  # a distractor in MOT20


def truth_file(given: Path) -> Path:
    """The ground truth that was `given`: a file, or the folder of its sequence."""
    found = (path for path in (given, given / "gt" / "gt.txt", given / "gt.txt") if path.is_file())
    if (file := next(found, None)) is None:
        raise InputError(f"{given} is no file of tracks, and has no gt/gt.txt. Give one sequence's ground truth.")
    return file


def score_tracks(truth: Path, results: Path) -> dict[str, float]:
    """The scores of the tracks in the file `results` against those in `truth`, as fractions and counts."""
    objects, found = dict(by_frame(truth)), _in_classes_of(truth, results)
    info = sequence_info(truth.parent.parent if truth.parent.name == "gt" else truth.parent)
    if (length := as_number(info.get("seqlength"))) and max(found, default=0) > length:
        raise InputError(f"{results} has frame {max(found)}, and the sequence has {length:.0f}. Is it of another one?")
    distractors = (*DISTRACTORS, *([NON_MOTORISED_VEHICLE] if info.get("name", "").startswith("MOT20") else []))
    has_own_classes, frames = bool(class_names(truth)), []
    for frame in sorted(objects.keys() | found.keys()):
        true, own = objects.get(frame, []), found.get(frame, [])
        overlap = ious(true, own)
        if has_own_classes:
            overlap *= np.array([[b.label in (None, a.label) for b in own] for a in true], bool).reshape(overlap.shape)
        counts = np.array(
            [bool(row.score) and (has_own_classes or row.label in (None, PEDESTRIAN)) for row in true], bool
        )
        kept = _not_on([row.label in distractors and not has_own_classes for row in true], overlap)
        frames.append((_ids(true, counts, truth), _ids(own, kept, results), overlap[counts][:, kept]))
    if not any(len(ids) for ids, _, _ in frames):
        raise InputError(f"{truth} has no row that counts, so there is nothing to score.")
    measured = imported("trackers.eval").compute_clear_metrics(*map(list, zip(*frames, strict=True)))
    overlaps = Overlaps.of(frames)
    measured |= overlaps.hota() | overlaps.identity()
    return {ours: float(measured[theirs]) for ours, theirs in NAMES.items()} | {
        ours: int(measured[theirs]) for ours, theirs in COUNTS.items()
    }


def _in_classes_of(truth: Path, results: Path) -> dict[int, list[Row]]:
    """The rows of `results` by frame, with their classes numbered as in `truth`. Other classes are left out."""
    found, theirs = dict(by_frame(results)), [name.casefold() for name in class_names(truth)]
    labels = {row.label for rows in found.values() for row in rows if row.label is not None}
    if not names_file(results).is_file():
        if not theirs and labels - {0, PEDESTRIAN}:
            raise InputError(f"{results} has several classes, and {truth} only pedestrians. Track that class alone.")
        return found
    ours, theirs = dict(enumerate(class_names(results), 1)), theirs or [PERSON]
    numbers = {label: theirs.index(name.casefold()) + 1 for label, name in ours.items() if name.casefold() in theirs}
    if others := sorted(ours.get(label, str(label)) for label in labels - numbers.keys()):
        log.warning("%s has no class %s, so those tracks are not scored.", truth, abridge(others))
    kept: dict[int | None, int | None] = {None: None} | numbers
    return {n: [row._replace(label=kept[row.label]) for row in rows if row.label in kept] for n, rows in found.items()}


def _not_on(is_distractor: Sequence[bool], overlap: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which results are not matched to a distractor, where all objects compete for them."""
    kept = np.ones(overlap.shape[1], bool)
    if any(is_distractor):
        close = np.where(overlap >= 0.5 - np.finfo(float).eps, overlap, 0)
        for row, column in zip(*linear_sum_assignment(close, maximize=True), strict=True):
            kept[column] = not (is_distractor[row] and close[row, column])
    return kept


def _ids(rows: Sequence[Row], kept: NDArray[np.bool_], file: Path) -> NDArray[np.int64]:
    ids = np.array([row.id for row in rows], np.int64)[kept]
    if (ids < 0).any():
        raise InputError(
            f"{file} has the id {ids.min()}, so it holds detections. `runner track --detections` links them."
        )
    if len(set(ids.tolist())) < len(ids):
        raise InputError(f"{file} has an id twice in frame {rows[0].frame}. A track has one box in a frame.")
    return ids
