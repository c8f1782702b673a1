"""Fitting anchors by k-means."""

import numpy as np
import pytest

from runner.data.detection.anchors import fit_anchors, mean_iou


@pytest.mark.parametrize("counts", [(50, 50, 50), (30_000, 300, 300)])
def test_clusters_are_found_in_any_order_and_sorted_by_area(counts):
    generator, centres = np.random.default_rng(0), np.array([[10.0, 12], [90, 20], [40, 160]])
    sides = np.repeat(centres, counts, axis=0) * generator.uniform(0.95, 1.05, (sum(counts), 2))
    anchors = fit_anchors(sides, 3)
    np.testing.assert_allclose(anchors, centres, rtol=0.02)
    assert np.array_equal(anchors, fit_anchors(generator.permutation(sides), 3))


def test_anchors_repeat_when_there_are_too_few_boxes():
    anchors = fit_anchors(np.array([[30.0, 40], [10, 20], [0, 5]]), 5)
    assert anchors.shape == (5, 2)
    assert np.unique(anchors, axis=0).tolist() == [[10, 20], [30, 40]]


def test_there_are_no_anchors_without_boxes():
    with pytest.raises(ValueError, match="at least one box"):
        fit_anchors(np.zeros((0, 2)), 5)


def test_the_fit_is_the_mean_iou_with_the_best_anchor():
    assert mean_iou(np.array([[10.0, 10], [40, 20]]), np.array([[10.0, 10], [20, 20]])) == 0.75
