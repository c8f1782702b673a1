"""The matches, resamples, kinds of error and thresholds behind the analyses."""

import numpy as np
import pytest
from made_up_detections import as_scored, detected, images

from runner.analysis import bootstrap, comparison
from runner.analysis.review.findings import Findings
from runner.analysis.scored import Scored
from runner.vision.metrics.box_errors import BoxErrors, Kind
from runner.vision.metrics.box_matching import match
from runner.vision.metrics.boxes import coco_scores
from runner.vision.metrics.coco_matching import RECALLS, CocoMatches, average_precision
from runner.vision.metrics.operating_points import at_thresholds, choose_threshold

CLASSES = ["a", "b", "c"]


def made_up(seed, count=30, **options):
    generator = np.random.default_rng(seed)
    return detected(images(count, CLASSES, generator), CLASSES, generator, **options)


def record(truth, found):
    """`truth` has (class, corners), and `found` (class, corners, score)."""
    flags = [False] * len(truth)
    objects = {"labels": [one[0] for one in truth], "boxes": [one[1] for one in truth], "areas": [100.0] * len(truth)}
    columns = {key: [one[i] for one in found] for i, key in enumerate(("labels", "boxes", "scores"))}
    about = {"image": "x.jpg", "image_id": 1, "width": 600, "height": 600}
    return about | columns | {"truth": objects | {"crowd": flags, "difficult": flags}}


def box(x, width=10):
    return [x, 0, x + width, 10]


@pytest.mark.parametrize("seed", range(4))
def test_a_weighted_ap_is_cocos_on_the_repeated_images(seed):
    records = made_up(seed, false=150 if seed == 3 else 4)
    for number, one in enumerate(records):  # equal scores would be ordered otherwise among the repeats
        one["scores"] = [score + 1e-6 * number + 1e-9 * i for i, score in enumerate(one["scores"])]
    weights = np.column_stack([np.ones(30, int), np.random.default_rng(seed).poisson(1, 30)])
    aps = CocoMatches.of(records, CLASSES).weighted_aps(weights)
    for column in range(2):
        rows = np.repeat(np.arange(30), weights[:, column])
        expected = coco_scores([records[row] | {"image_id": i} for i, row in enumerate(rows)], CLASSES)
        found = aps[..., column]
        assert [found.mean(), found[0].mean(), found[5].mean(), found[:, 1].mean()] == pytest.approx(
            [expected[name] for name in ("map", "map50", "map75", "ap/b")]
        )


def test_a_recall_at_one_of_cocos_points_falls_on_the_side_that_its_rounding_decides():
    for total in range(1, 301):
        found = np.arange(1, total + 1)
        precision = found / found**2
        expected = precision[np.searchsorted(found / total, RECALLS)].mean()
        assert average_precision(found[:, None], found[:, None] ** 2, np.array([total])) == pytest.approx([expected])


def test_the_interval_of_an_accuracy_is_that_of_the_normal_approximation():
    def scored(name, right):
        records = [{"right": one} for one in right]
        score = lambda some: {"accuracy": np.mean([one["right"] for one in some])}  # noqa: E731
        return Scored(name, "val", records, score(records), score, "accuracy")

    first = np.arange(400) < 300
    second = first | (np.arange(400) >= 380)  # each is uncertain by 0.04, and the pair by half of that
    result = comparison.compare([scored("A", first)], [scored("B", second)], None, 2000)
    margin = 1.96 * np.std(second ^ first) / 20
    assert result["difference"] == pytest.approx(0.05)
    assert result["interval"] == pytest.approx([0.05 - margin, 0.05 + margin], abs=0.004)
    assert result["better"] == "b"
    assert result == comparison.compare([scored("A", first)], [scored("B", second)], None, 2000)


def test_seeds_widen_the_interval():
    generator = np.random.default_rng(0)
    truth = images(60, CLASSES, generator)
    a, b = (
        [as_scored(detected(truth, CLASSES, generator, n), CLASSES) for n in some]
        for some in ([0.1, 0.02], [0.03, 0.1])
    )
    result = comparison.compare(a, b, None, 200)
    assert (result["better"], result["seeds"]["better"]) == ("b", None)
    assert "neither config" in result["verdict"]
    assert result["classes"].keys() == set(CLASSES)


def test_any_other_score_of_a_detector_is_resampled_through_its_records():
    scored = as_scored(made_up(0), CLASSES)
    slow, quick = (bootstrap.resampled(scored, name, 20)["map"] for name in ("f1", "map"))
    assert slow == pytest.approx(quick, abs=2e-3)


def test_each_kind_of_error_and_what_mending_it_wins():
    truth = [("a", box(0)), ("a", box(100)), ("a", box(200)), ("a", box(300)), ("b", box(400))]
    found = [
        ("a", box(0), 0.9),
        ("a", box(1), 0.8),
        ("a", box(500), 0.7),
        ("a", box(106), 0.6),
        ("b", box(200), 0.5),
        ("a", box(406), 0.4),
        ("b", box(400), 0.3),
    ]
    errors = BoxErrors.of([record(truth, found)], ["a", "b"])
    assert [Kind(kind).name for kind in errors.kinds] == [
        "RIGHT",
        "DUPLICATE",
        "BACKGROUND",
        "BAD_BOX",
        "WRONG_CLASS",
        "BOTH",
        "RIGHT",
    ]
    assert errors.aps() == pytest.approx([26 / 101, 0.5])
    assert errors.aps(Kind.BAD_BOX) == pytest.approx([(26 + 25 * 2 / 4) / 101, 0.5])
    assert errors.aps(Kind.WRONG_CLASS) == pytest.approx([(26 + 25 * 2 / 5) / 101, 1])
    assert errors.aps(Kind.MISSED) == pytest.approx([34 / 101, 0.5])
    assert errors.aps(Kind.MISSED, size=2) == pytest.approx(errors.aps())


def test_spoilt_labels_are_the_first_suspects():
    sound = [record([("a", box(0))], [("a", box(0), 0.7 + i / 1000), ("b", box(50), 0.1)]) for i in range(30)]
    spoilt = {
        "wrong class": record([("b", box(0))], [("a", box(0), 0.9)]),
        "missing label": record([], [("a", box(0), 0.9)]),
        "bad box": record([("a", box(0, 25))], [("a", box(0), 0.9)]),
        "spurious label": record([("a", box(0))], []),
    }
    found = Findings.of(as_scored([*spoilt.values(), *sound], ["a", "b"]))
    assert {one.image: one.kind for one in found.suspects[:4]} == dict(enumerate(spoilt))


def test_a_threshold_reaches_its_goal_and_no_other_does_better():
    matches = match(made_up(1), CLASSES)
    table = {score: at_thresholds(matches, [score] * 3) for score in matches.scores}
    precise, complete = table[choose_threshold(matches, precision=0.8)], table[choose_threshold(matches, recall=0.5)]
    assert precise["precision"] >= 0.8
    assert precise["recall"] == max(one["recall"] for one in table.values() if one["precision"] >= 0.8)
    assert complete["recall"] == min(one["recall"] for one in table.values() if one["recall"] >= 0.5)
    assert choose_threshold(matches, recall=1) is None
