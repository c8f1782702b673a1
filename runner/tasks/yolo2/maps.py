"""YOLOv2's output maps: their losses, and the boxes that they stand for. All in float32."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.tasks.detector import Detections
from runner.vision.box_ops import as_corners, iou, padded

CANDIDATES = 10  # boxes that enter non-maximum suppression, for each one that may be reported


class Maps(NamedTuple):
    """Each tensor is (batch, rows, columns, anchors, ...). A slot is one anchor of one cell."""

    confidence: Tensor  # a logit: how well does this slot's box fit an object?
    offsets: Tensor  # x and y of the centre within its cell, from 0 to 1
    log_scales: Tensor  # of the width and height, relative to the anchor's
    logits: Tensor  # of the classes
    boxes: Tensor  # corners in the input's pixels
    stride: int  # input pixels to a cell


def read_maps(outputs: Tensor, anchors: Tensor, stride: int) -> Maps:
    """Give the head's output, (batch, anchors * (5 + classes), rows, columns), its meaning."""
    batch, _, rows, columns = outputs.shape
    slots = outputs.float().permute(0, 2, 3, 1).reshape(batch, rows, columns, anchors.shape[0], -1)
    x, y = (torch.arange(count, device=outputs.device) for count in (columns, rows))
    cells = torch.stack(torch.meshgrid(y, x, indexing="ij")[::-1], -1)[:, :, None]
    offsets, log_scales = slots[..., 1:3].sigmoid(), slots[..., 3:5]
    sides = anchors.float() * log_scales.clamp(max=8).exp()  # no input is wider than e^8 anchors
    boxes = as_corners((cells + offsets) * stride, sides)
    return Maps(slots[..., 0], offsets, log_scales, slots[..., 5:], boxes, stride)


def losses(
    maps: Maps, boxes: list[Tensor], labels: list[Tensor], anchors: Tensor, ignore: float, rescore: bool
) -> dict[str, Tensor]:
    """The five terms, each summed over an image and averaged over the batch.

    An object is taught to one slot: in the cell of its centre, the anchor that is most like it.
    """
    batch, rows, columns, count = maps.confidence.shape
    confidence, offsets, log_scales, logits, found = (part.flatten(1, 3) for part in maps[:5])
    wanted, classes = padded(boxes), padded(labels)  # (batch, objects, ...) from here on; padding has no area
    centres, sides = (wanted[..., :2] + wanted[..., 2:]) / (2 * maps.stride), wanted[..., 2:] - wanted[..., :2]
    x, y = centres[..., 0].long().clamp(0, columns - 1), centres[..., 1].long().clamp(0, rows - 1)
    anchor = iou(F.pad(sides, (2, 0))[:, :, None], F.pad(anchors, (2, 0))).argmax(-1)
    slots = (y * columns + x) * count + anchor
    taught, occupied = _share_out(slots, (sides > 0).all(-1), confidence.shape[1])
    at = torch.arange(batch, device=slots.device)[:, None], slots

    found = found.detach()
    background = ~occupied & (iou(found[:, :, None], wanted[:, None]).amax(-1) <= ignore)
    fit = iou(found[at], wanted) if rescore else torch.ones_like(confidence[at])
    weights = taught * (2 - sides.prod(-1) / (rows * columns * maps.stride**2))  # small boxes count up to double
    wanted_scales = (sides.clamp(min=1e-3) / anchors[anchor]).log()
    terms = {
        "foreground": taught * F.binary_cross_entropy_with_logits(confidence[at], fit, reduction="none"),
        "background": background * F.softplus(confidence),
        "center": weights * (offsets[at] - (centres - torch.stack([x, y], -1))).square().sum(-1),
        "size": weights * (log_scales[at] - wanted_scales).square().sum(-1),
        "cls": taught * -logits[at].log_softmax(-1).gather(-1, classes[..., None])[..., 0],
    }
    return {name: term.sum() / batch for name, term in terms.items()}


def decode(maps: Maps, most: int, threshold: float, nms_threshold: float) -> list[Detections]:
    """The `most` best boxes of each image that score above `threshold` and that no better box of their class hides."""
    from torchvision.ops import nms  # takes seconds

    _, rows, columns, _, classes = maps.logits.shape
    reach = maps.stride * (rows + columns)
    all_scores = (maps.confidence.sigmoid()[..., None] * maps.logits.softmax(-1)).flatten(1)
    found = []
    for heat, corners in zip(all_scores, maps.boxes.flatten(1, 3), strict=True):
        scores, places = heat.topk(min(CANDIDATES * most, heat.shape[0]))
        boxes, labels = corners[places // classes], places % classes
        apart = boxes.clamp(-reach, reach) + labels[:, None] * (3 * reach)  # so that classes never overlap
        kept = nms(apart, scores, nms_threshold)[:most]
        kept = kept[(scores[kept] > threshold) & boxes[kept].isfinite().all(1)]
        found.append(Detections(boxes[kept], scores[kept], labels[kept]))
    return found


def _share_out(slots: Tensor, real: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which objects get their slot (of several that want one, the last), and which of `count` slots are taken."""
    numbers = torch.arange(slots.shape[1], device=slots.device)
    owners = slots.new_full((len(slots), count), -1).scatter_reduce(1, slots, torch.where(real, numbers, -1), "amax")
    return owners.gather(1, slots) == numbers, owners >= 0
