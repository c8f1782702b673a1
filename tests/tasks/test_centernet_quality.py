"""CenterNet with `model/score = quality`."""

import math

import pytest
import torch

from runner.tasks.centernet import quality
from runner.tasks.centernet.maps import Maps, Targets, losses, targets


def test_the_loss_is_the_quality_focal_loss():
    """Three cells: a positive whose box has an IoU of 0.5, a near negative and a far one."""
    truth = torch.tensor([0.0, 0, 2, 2]).expand(1, 1, 3, 4)
    wanted = Targets(torch.tensor([[[[1, 0.2, 0]]]]), truth, torch.tensor([[[0.5, 0.1, 0]]]))
    centres, sides = torch.ones(1, 1, 3, 2), torch.tensor([1.0, 2]).expand(1, 1, 3, 2)
    maps = Maps(torch.tensor([[[[0.8, 0.6, 0.1]]]]).logit(), centres, sides)
    positive = 2 * 0.3**2 * (math.log(0.8) + math.log(0.2)) / 2
    expected = -(positive + 0.8**2 * 0.6**2 * math.log(0.4) + 0.1**2 * math.log(0.9))
    assert quality.quality_focal_loss(maps, wanted).item() == pytest.approx(expected, rel=1e-5)


def test_ideal_maps_have_no_loss_and_decode_to_the_ground_truth():
    boxes, labels = torch.tensor([[0.2, 1, 5.1, 7.3], [9.5, 2.5, 10.1, 3.2], [4, 4, 22, 18]]), torch.tensor([1, 0, 1])
    heatmap, wanted, _ = targets([8 * boxes], [labels], torch.Size((1, 2, 20, 24)), 8)
    starts, ends = wanted[..., :2], wanted[..., 2:]
    maps = Maps(torch.where(heatmap >= quality.POSITIVE_HEIGHT, 20.0, -20.0), (starts + ends) / 2, ends - starts)
    assert (maps.logits > 0).sum() > 10
    terms = losses(maps, [8 * boxes], [labels], 8, quality.quality_focal_loss)
    assert all(abs(term) < 1e-5 for term in terms.values())
    (found,) = quality.decode(maps, stride=8, max_detections=100, threshold=0.01, nms_threshold=0.6)
    order = found.boxes[:, 1].argsort()
    torch.testing.assert_close(found.boxes[order], boxes * 8)
    assert torch.equal(found.labels[order], labels)


def test_boxes_vote_within_their_class_whatever_the_threshold():
    scores = torch.tensor([[[[0.8, 0.4, 0.3]], [[1e-6, 1e-6, 0.7]]]])
    sides = torch.tensor([4.0, 5, 1])[None, None, :, None].expand(1, 1, 3, 2)
    maps = Maps(scores.logit(), torch.full((1, 1, 3, 2), 1.5), sides)
    (low,), (high,) = (quality.decode(maps, 1, 5, threshold, 0.6) for threshold in (0.1, 0.75))
    assert low.labels.tolist() == [0, 1, 0]
    assert low.boxes[0].tolist() == high.boxes[0].tolist() == pytest.approx([-0.6, -0.6, 3.6, 3.6])
    assert len(high.boxes) == 1


def test_an_image_without_objects_has_a_loss_and_gradients(centernet):
    task = centernet(score="quality")
    empty = {"boxes": [torch.zeros(0, 4)] * 2, "labels": [torch.zeros(0, dtype=torch.int64)] * 2}
    terms = task({"images": torch.randint(255, (2, 3, 64, 64), dtype=torch.uint8)} | empty)
    sum(terms.values()).backward()
    assert terms["heatmap"] > 0
    assert all(weight.grad.isfinite().all() for weight in task.parameters())
