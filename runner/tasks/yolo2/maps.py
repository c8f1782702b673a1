"""Compute YOLOv2's losses, and decode its output maps into boxes. All in float32."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.tasks.detector import Detections
from runner.vision.box_ops import as_corners, iou, padded

CANDIDATES = 10  # boxes that enter non-maximum suppression, for each one that may be reported


class Maps(NamedTuple):
    """YOLOv2's predictions for every anchor position, which is one anchor in one cell.

    Each tensor is (batch, rows, columns, anchors, ...).
    """

    confidence: Tensor  # a logit: how well does this position's box fit an object?
    offsets: Tensor  # x and y of the centre within its cell, from 0 to 1
    log_scales: Tensor  # of the width and height, relative to the anchor's
    logits: Tensor  # of the classes
    boxes: Tensor  # corners in the input's pixels
    stride: int  # input pixels to a cell


def read_maps(outputs: Tensor, anchors: Tensor, stride: int) -> Maps:
    """Convert the head's raw `outputs`, (batch, anchors * (5 + classes), rows, columns), into `Maps`.

    `anchors` is (anchors, 2), widths and heights in input pixels. `stride` is the input pixels per cell.
    """
    batch, _, rows, columns = outputs.shape
    raw = outputs.float().permute(0, 2, 3, 1).reshape(batch, rows, columns, anchors.shape[0], -1)
    x, y = (torch.arange(count, device=outputs.device) for count in (columns, rows))
    cells = torch.stack(torch.meshgrid(y, x, indexing="ij")[::-1], -1)[:, :, None]
    offsets, log_scales = raw[..., 1:3].sigmoid(), raw[..., 3:5]
    sides = anchors.float() * log_scales.clamp(max=8).exp()  # no input is wider than e^8 anchors
    boxes = as_corners((cells + offsets) * stride, sides)
    return Maps(raw[..., 0], offsets, log_scales, raw[..., 5:], boxes, stride)


def losses(
    maps: Maps, boxes: list[Tensor], labels: list[Tensor], anchors: Tensor, ignore_threshold: float, rescore: bool
) -> dict[str, Tensor]:
    """Compute the five loss terms, each summed over an image and averaged over the batch.

    An object is assigned to one anchor position: in the cell of its centre, the anchor whose shape is most like it.

    Args:
        maps: The predictions.
        boxes: For each image, (objects, 4) ground-truth corners in input pixels.
        labels: For each image, (objects,) class indices.
        anchors: Widths and heights in input pixels, (anchors, 2).
        ignore_threshold: A prediction whose IoU with some object is above this has no background loss.
        rescore: Whether the confidence's target is the predicted box's IoU with its object, rather than 1.
    """
    batch, rows, columns, count = maps.confidence.shape
    confidence, offsets, log_scales, logits, predicted = (part.flatten(1, 3) for part in maps[:5])
    target_boxes, classes = padded(boxes), padded(labels)  # (batch, objects, ...) from here on; padding has no area
    centres = (target_boxes[..., :2] + target_boxes[..., 2:]) / (2 * maps.stride)
    sides = target_boxes[..., 2:] - target_boxes[..., :2]
    x, y = centres[..., 0].long().clamp(0, columns - 1), centres[..., 1].long().clamp(0, rows - 1)
    anchor = iou(F.pad(sides, (2, 0))[:, :, None], F.pad(anchors, (2, 0))).argmax(-1)
    positions = (y * columns + x) * count + anchor
    assigned, occupied = _assign(positions, (sides > 0).all(-1), confidence.shape[1])
    at = torch.arange(batch, device=positions.device)[:, None], positions

    predicted = predicted.detach()
    background = ~occupied & (iou(predicted[:, :, None], target_boxes[:, None]).amax(-1) <= ignore_threshold)
    target_confidence = iou(predicted[at], target_boxes) if rescore else torch.ones_like(confidence[at])
    weights = assigned * (2 - sides.prod(-1) / (rows * columns * maps.stride**2))  # small boxes count up to double
    target_scales = (sides.clamp(min=1e-3) / anchors[anchor]).log()
    confidence_losses = F.binary_cross_entropy_with_logits(confidence[at], target_confidence, reduction="none")
    terms = {
        "foreground": assigned * confidence_losses,
        "background": background * F.softplus(confidence),
        "center": weights * (offsets[at] - (centres - torch.stack([x, y], -1))).square().sum(-1),
        "size": weights * (log_scales[at] - target_scales).square().sum(-1),
        "cls": assigned * -logits[at].log_softmax(-1).gather(-1, classes[..., None])[..., 0],
    }
    return {name: term.sum() / batch for name, term in terms.items()}


def decode(maps: Maps, max_detections: int, threshold: float, nms_threshold: float) -> list[Detections]:
    """Turn `maps` into each image's detections, with non-maximum suppression within each class.

    Args:
        maps: The predictions.
        max_detections: How many of the best boxes are kept for each image.
        threshold: Only boxes that score above this are kept.
        nms_threshold: A box is suppressed when its IoU with a better one of its class is above this.
    """
    from torchvision.ops import nms  # takes seconds to import

    _, rows, columns, _, classes = maps.logits.shape
    extent = maps.stride * (rows + columns)
    all_scores = (maps.confidence.sigmoid()[..., None] * maps.logits.softmax(-1)).flatten(1)
    detections = []
    for image_scores, corners in zip(all_scores, maps.boxes.flatten(1, 3), strict=True):
        scores, indices = image_scores.topk(min(CANDIDATES * max_detections, image_scores.shape[0]))
        boxes, labels = corners[indices // classes], indices % classes
        shifted = boxes.clamp(-extent, extent) + labels[:, None] * (3 * extent)  # so that classes never overlap
        kept = nms(shifted, scores, nms_threshold)[:max_detections]
        kept = kept[(scores[kept] > threshold) & boxes[kept].isfinite().all(1)]
        detections.append(Detections(boxes[kept], scores[kept], labels[kept]))
    return detections


def _assign(positions: Tensor, real: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give each anchor position to at most one object. Of several that want the same one, the last wins.

    `positions` and `real` are (batch, objects), and `real` is false for padding. Return which objects were assigned,
    (batch, objects), and which of the `count` positions are occupied, (batch, count).
    """
    numbers = torch.arange(positions.shape[1], device=positions.device)
    claims = torch.where(real, numbers, -1)
    owners = positions.new_full((len(positions), count), -1).scatter_reduce(1, positions, claims, "amax")
    return owners.gather(1, positions) == numbers, owners >= 0
