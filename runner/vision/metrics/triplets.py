"""The scores of human-object interactions: the AP of triplets of a subject, a verb and an object."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from runner.vision.metrics.box_matching import Matches, Record
from runner.vision.metrics.boxes import voc_scores

LEAST_IOU = 0.5
RARE_BELOW = 10  # training examples, as in HICO-DET

Kind = tuple[str, str, str]
"""A triplet's class: that of its subject, its verb, and that of its object."""


def triplet_scores(records: Sequence[Record], trained: Mapping[Kind, int]) -> dict[str, float]:
    """Score the `interactions` of `records`. `trained` counts each kind's examples in the training split.

    A triplet is right if its kind is, and both its boxes overlap those of a true one that no better triplet has found.
    The means are over the kinds that occur in the ground truth. A verb's AP pools all its kinds.
    """
    totals = Counter(kind_of(record["truth"], one) for record in records for one in record["truth"]["interactions"])
    found = sorted((row for record in records for row in judge_triplets(record)), key=lambda row: -row[1])
    by_kind, by_verb = defaultdict(list), defaultdict(list)
    for kind, _, is_right in found:
        by_kind[kind].append(is_right)
        by_verb[kind[1]].append(is_right)
    aps = {kind: _average_precision(by_kind[kind], total) for kind, total in totals.items()}
    verbs = Counter(kind[1] for kind in totals.elements())
    of_verbs = {f"hoi_ap/{verb}": _average_precision(by_verb[verb], verbs[verb])[0] for verb in sorted(verbs)}
    means = {
        "hoi_map_rare": [ap for kind, (ap, _) in aps.items() if trained.get(kind, 0) < RARE_BELOW],
        "hoi_map_nonrare": [ap for kind, (ap, _) in aps.items() if trained.get(kind, 0) >= RARE_BELOW],
        "hoi_map_voc07": [ap for _, ap in aps.values()],
        "hoi_map_verbs": list(of_verbs.values()),
    }
    scores = {"hoi_map": float(np.mean([ap for ap, _ in aps.values()] or 0))}
    return scores | {name: float(np.mean(values)) for name, values in means.items() if values} | of_verbs


def kind_of(objects: Record, triplet: Record) -> Kind:
    """The subject's class, the verb and the object's class of a `triplet` among these `objects`."""
    return objects["labels"][triplet["subject"]], triplet["verb"], objects["labels"][triplet["object"]]


def judge_triplets(record: Record) -> Iterator[tuple[Kind, float, bool]]:
    """The kind and score of each triplet in `record`, and whether it is right. It claims the true one it fits best."""
    truth, waiting, claimed = record["truth"], defaultdict(list), set()
    for one in truth["interactions"]:
        waiting[kind_of(truth, one)].append((one["subject"], one["object"]))
    for one in sorted(record["interactions"], key=lambda one: -one["score"]):
        kind, boxes = kind_of(record, one), (record["boxes"][one["subject"]], record["boxes"][one["object"]])
        fits = {pair: min(map(_iou, boxes, (truth["boxes"][end] for end in pair))) for pair in waiting.get(kind, ())}
        best = max(fits, key=fits.__getitem__, default=None)
        is_right = best is not None and fits[best] >= LEAST_IOU and (kind, best) not in claimed
        claimed |= {(kind, best)} if is_right else set()
        yield kind, one["score"], is_right


def _iou(a: Sequence[float], b: Sequence[float]) -> float:
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared) if shared else 0.0


def _average_precision(is_right: Sequence[bool], total: int) -> tuple[float, float]:
    """The area under the curve of triplets that come best first, and its mean at 11 points."""
    zeros = np.zeros(len(is_right), np.int64)
    scores = voc_scores(Matches(zeros.astype(np.float64), np.array(is_right, bool), zeros, zeros, np.array([[total]])))
    return scores["map_voc12"], scores["map_voc07"]
