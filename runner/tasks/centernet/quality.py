"""CenterNet with `model/score = quality`: a cell's score is the IoU that it expects of its box.

The loss is the quality focal loss (Li and others, "Generalized Focal Loss", 2020). All cells near an object's centre
learn to report it, so boxes are read from all cells and thinned by non-maximum suppression.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.tasks.centernet.maps import VOTE_IOU, Maps, Targets
from runner.tasks.detector import Detections
from runner.vision.box_ops import as_corners, iou

POSITIVE_HEIGHT = 0.3  # a cell reports an object where its Gaussian is at least this high
POSITIVE_CELLS = 8  # the cells of an object that has this many weigh about 1 each
CANDIDATES = 10  # cells that enter non-maximum suppression, for each detection that may come out
MOST_CANDIDATES = 10_000


def quality_focal_loss(maps: Maps, wanted: Targets) -> Tensor:
    """Sum the quality focal loss of `maps` against the `wanted` targets.

    A large object has more positive cells than a small one, so each of them weighs less. A negative counts less the
    nearer it is to a centre.
    """
    heatmap = wanted.heatmap
    is_positive = (heatmap >= POSITIVE_HEIGHT) & (heatmap == heatmap.amax(1, keepdim=True))
    quality = is_positive * iou(as_corners(maps.centres, maps.sides).detach(), wanted.boxes)[:, None]
    weights = torch.where(is_positive, (POSITIVE_CELLS * wanted.weights).sqrt()[:, None], (1 - heatmap).square())
    errors = F.binary_cross_entropy_with_logits(maps.logits, quality, reduction="none")
    return (weights * (quality - maps.logits.sigmoid()).square() * errors).sum()


def decode(maps: Maps, stride: int, max_detections: int, threshold: float, nms_threshold: float) -> list[Detections]:
    """Turn the best cells of each image into detections, with boxes in input pixels.

    Each box that survives is averaged with those of its class that overlap it well, weighted by their squared scores.

    Args:
        maps: The predictions.
        stride: Input pixels per cell.
        max_detections: The most that are kept for each image.
        threshold: Only boxes that score above this are kept.
        nms_threshold: A box is suppressed when its IoU with a better one of its class is above this.
    """
    from torchvision.ops import nms  # takes seconds to import

    detections = []
    for heatmap, corners in zip(maps.logits.sigmoid(), as_corners(maps.centres, maps.sides), strict=True):
        _, height, width = heatmap.shape
        scores, indices = heatmap.flatten().topk(min(CANDIDATES * max_detections, MOST_CANDIDATES, heatmap.numel()))
        labels, boxes = indices // (height * width), corners.flatten(0, 1)[indices % (height * width)]
        # Each class is moved to a place of its own, so that classes never overlap.
        reach = height + width
        apart = boxes.clamp(-reach, 2 * reach) + (3 * reach * labels)[:, None]
        kept = nms(apart, scores, nms_threshold)[:max_detections]
        votes = ((iou(apart[kept][:, None], apart) >= VOTE_IOU) * scores.square())[..., None]
        voted = (votes * boxes).sum(1) / votes.sum(1)
        keep = (scores[kept] > threshold) & voted.isfinite().all(1)
        detections.append(Detections(voted[keep] * stride, scores[kept][keep], labels[kept][keep]))
    return detections
