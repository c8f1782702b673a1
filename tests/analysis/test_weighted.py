"""The built-in heads' scores on resamples equal those of scoring each resample anew."""

import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from runner.analysis import bootstrap
from runner.analysis.scored import Scored
from runner.analysis.weighted.kitti import WeightedKitti
from runner.analysis.weighted.triplets import WeightedTriplets
from runner.tasks.centernet.heads.box3d import Box3d
from runner.vision.metrics.triplets import triplet_scores


def assert_as_scored_anew(weighted, score, generator, resamples):
    records = weighted.records
    weights = generator.multinomial(len(records), [1 / len(records)] * len(records), resamples).T
    weights[:, 0], weights[:, 1] = 1, np.arange(len(records)) == 0
    names = list(score(records))
    assert all(map(weighted.has, names))
    assert not weighted.has("map")
    found = weighted.prepare(names)(weights)
    for column, counts in enumerate(weights.T):
        anew = score([records[row] for row in np.repeat(np.arange(len(records)), counts)])
        expected = {name: anew.get(name, math.nan) for name in names}
        assert {name: found[name][column] for name in names} == pytest.approx(expected, nan_ok=True)
    return weights, found


def street(generator):
    count = generator.integers(9)
    types = generator.choice(["Car", "Car", "Car", "Van", "Pedestrian", "DontCare"], count).tolist()
    rows = generator.uniform(
        [0, 0, -3, 0, 0, 20, 20, 1, 1, 3, -4, 1, 8, -3], [0.4, 2, 3, 90, 30, 90, 120, 2, 2, 4, 4, 2, 16, 3], (count, 14)
    )
    rows[:, 1], rows[:, 5:7] = rows[:, 1].round(), rows[:, 3:5] + rows[:, 5:7]
    near = np.repeat(np.arange(count), generator.integers(4, size=count))
    found = rows[near] + generator.normal(size=(len(near), 14)) * ([0.3] * 3 + [3] * 4 + [0.1] * 7)
    columns = {"alpha": 2, "dimensions": slice(7, 10), "location": slice(10, 13), "rotation_y": 13}
    return {
        "truth": {"kitti": {"types": types, "rows": rows.tolist()}},
        "labels": ["Pedestrian" if types[row] == "Pedestrian" else "Car" for row in near],
        "boxes": found[:, 3:7].tolist(),
        "scores": generator.random(len(near)).round(2).tolist(),
        "fields": {name: found[:, at].tolist() for name, at in columns.items()} | {"confidence": [1] * len(near)},
    }


@pytest.mark.slow
def test_kittis_scores():
    generator, classes = np.random.default_rng(0), ["Car", "Cyclist", "Pedestrian", "Van"]
    weighted, head = WeightedKitti([street(generator) for _ in range(40)], classes), SimpleNamespace(_reported=classes)
    weights, found = assert_as_scored_anew(weighted, lambda records: Box3d.score(head, records), generator, 5)
    assert 0.05 < found["ap3d_loose"][0] < 0.95
    for name in "ap3d_loose", "aos", "apbev/Car/hard":
        np.testing.assert_array_equal(weighted.prepare([name])(weights)[name], found[name])


def scene(generator):
    def triplets(count):
        ends = (generator.permutation(3)[:2].tolist() for _ in range(count))
        return [
            {"subject": a, "object": b, "verb": str(generator.choice(["hold", "kick"])), "score": score}
            for (a, b), score in zip(ends, generator.permutation(20) / 20, strict=False)  # equal ones in other images
        ]

    objects = {"boxes": [[x, 0, x + 10, 10] for x in (0, 2, 40)], "labels": ["person", "person", "ball"]}
    return objects | {"interactions": triplets(8), "truth": objects | {"interactions": triplets(generator.integers(3))}}


def test_the_scores_of_interactions(monkeypatch):
    monkeypatch.setattr("runner.analysis.weighted.tally._CELLS", 20)
    generator, trained = np.random.default_rng(0), {("person", "hold", "ball"): 10}
    weighted = WeightedTriplets([scene(generator) for _ in range(25)], trained)
    _, found = assert_as_scored_anew(weighted, lambda records: triplet_scores(records, trained), generator, 12)
    assert 0.05 < found["hoi_map"][0] < 0.95


def test_the_bootstrap_gives_the_same_with_the_quick_way_as_without(monkeypatch):
    monkeypatch.setattr(bootstrap, "_CELLS", 100)  # several blocks
    generator = np.random.default_rng(1)
    records, score = [scene(generator) for _ in range(25)], functools.partial(triplet_scores, trained={})
    plain = Scored("A", "val", records, score(records), score, "hoi_map")
    quick = replace(plain, score=None, weighted=dict.fromkeys(plain.scores, WeightedTriplets(records, {})))
    expected = bootstrap.resampled(plain, "hoi_map", 10)
    for alone, names in (False, list(expected)), (True, ["hoi_map"]):
        found = bootstrap.resampled(quick, "hoi_map", 10, alone)
        assert list(found) == names
        np.testing.assert_allclose([found[name] for name in names], [expected[name] for name in names])
