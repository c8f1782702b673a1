"""Build CenterNet's targets, compute its losses, and decode its output maps into boxes. All in float32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.tasks.detector import Detections
from runner.vision.box_ops import EPSILON, as_corners, giou, intersection_and_union, padded

SIGMA_FRACTION = 0.09  # a Gaussian's standard deviation, as a fraction of its box's side
MIN_SIGMA = 0.4  # cells, the least standard deviation
MIN_ASSIGNED_HEIGHT = 0.05  # a cell is assigned to an object only where its Gaussian is at least this high
VOTE_RADIUS = 2  # cells within this distance of a peak vote on its box
VOTE_IOU = 0.6  # a cell votes only if its box has this IoU with the peak's
# The most cells of Gaussians that are drawn in one go. A CPU is quickest on what fits its caches, and a GPU with few
# launches; its limit is 128 MiB of them.
CPU_CELLS, GPU_CELLS = 2**17, 2**25


class Maps(NamedTuple):
    """CenterNet's predictions for every cell of the output grid."""

    logits: Tensor  # (batch, classes, rows, columns): is an object's centre in this cell?
    centres: Tensor  # (batch, rows, columns, 2): x and y of that centre, in cells
    sides: Tensor  # (batch, rows, columns, 2): the object's width and height, in cells


class Targets(NamedTuple):
    """The training targets for every cell of the output grid."""

    heatmap: Tensor  # (batch, classes, rows, columns), exactly 1 at a centre
    boxes: Tensor  # (batch, rows, columns, 4): the corners of the object assigned to a cell, in cells
    weights: Tensor  # (batch, rows, columns), summing to 1 over the cells of each object


def read_maps(logits: Tensor, offsets: Tensor, log_sides: Tensor) -> Maps:
    """Convert the head's raw outputs, each (batch, channels, rows, columns), into `Maps`.

    `logits` has a channel for each class. `offsets` is x and y from a cell's middle to the object's centre, and
    `log_sides` is the log of its width and height, both in cells.
    """
    x, y = (torch.arange(count, device=logits.device) + 0.5 for count in (logits.shape[3], logits.shape[2]))
    cells = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    sides = log_sides.float().clamp(max=8).exp()  # no input is wider than e^8 cells
    return Maps(logits.float(), cells + offsets.float().permute(0, 2, 3, 1), sides.permute(0, 2, 3, 1))


def targets(
    boxes: list[Tensor], labels: list[Tensor], shape: torch.Size, stride: int, values: list[Tensor] | None = None
) -> Targets:
    """Build the targets of a batch: a Gaussian for each object, and the box that each cell is assigned to.

    Args:
        boxes: For each image, (objects, 4) corners in input pixels.
        labels: For each image, (objects,) class indices.
        shape: The heatmap's (batch, classes, rows, columns).
        stride: Input pixels per cell.
        values: For each image, (objects, 4) pixels that the cells are assigned in place of the boxes.
    """
    batch, _, rows, columns = shape
    heatmap = boxes[0].new_zeros(shape)
    cells = max(1, *map(len, boxes)) * rows * columns
    count = max((CPU_CELLS if heatmap.is_cpu else GPU_CELLS) // cells, 1)
    groups = (slice(start, start + count) for start in range(0, batch, count))
    drawn = []
    for group in groups:
        corners = padded(boxes[group]) / stride
        assigned = corners if values is None else padded(values[group]) / stride
        drawn.append(_draw_gaussians(heatmap[group], corners, padded(labels[group], -1), assigned))
    return Targets(heatmap, *(torch.cat(parts) for parts in zip(*drawn, strict=True)))


def centre_loss(maps: Maps, wanted: Targets) -> Tensor:
    """Sum the focal loss of `maps` against the `wanted` targets, so that their peaks become the objects' centres."""
    return focal_loss(maps.logits, wanted.heatmap)


def losses(
    maps: Maps,
    boxes: list[Tensor],
    labels: list[Tensor],
    stride: int,
    heatmap_loss: Callable[[Maps, Targets], Tensor] = centre_loss,
) -> dict[str, Tensor]:
    """Compute the loss terms `heatmap`, `size` and `offset`, each a mean over the batch's objects.

    Args:
        maps: The predictions.
        boxes: For each image, (objects, 4) ground-truth corners in input pixels.
        labels: For each image, (objects,) class indices.
        stride: Input pixels per cell.
        heatmap_loss: Gives the first term, as a sum over all cells.
    """
    wanted, objects = targets(boxes, labels, maps.logits.shape, stride), max(sum(map(len, boxes)), 1)
    heatmap = heatmap_loss(maps, wanted) / objects
    centre_errors = (maps.centres - (wanted.boxes[..., :2] + wanted.boxes[..., 2:]) / 2).abs().mean(-1)
    return {
        "heatmap": heatmap,
        "size": (wanted.weights * (1 - giou(as_corners(maps.centres, maps.sides), wanted.boxes))).sum() / objects,
        "offset": (wanted.weights * centre_errors).sum() / objects,
    }


def focal_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """Sum the focal loss of "Objects as Points" between `logits` and the target `heatmap`, which have one shape.

    Cells where the target is exactly 1 are positives. A negative counts less the nearer it is to a centre.
    """
    scores = logits.sigmoid()
    at_centre = (1 - scores).square() * F.logsigmoid(logits)
    elsewhere = (1 - heatmap).square().square() * scores.square() * F.logsigmoid(-logits)
    return -torch.where(heatmap == 1, at_centre, elsewhere).sum()


def decode(maps: Maps, stride: int, max_detections: int, threshold: float) -> list[Detections]:
    """Turn the peaks of each image's heatmaps into detections, with boxes in input pixels.

    Args:
        maps: The predictions.
        stride: Input pixels per cell.
        max_detections: How many of the highest peaks are kept for each image.
        threshold: Only peaks that score above this are kept.
    """
    peaks = maps.logits == F.max_pool2d(maps.logits, 3, stride=1, padding=1)
    all_corners, detections = as_corners(maps.centres, maps.sides), []
    for heatmap, is_peak, corners in zip(maps.logits.sigmoid(), peaks, all_corners, strict=True):
        scores, indices = torch.where(is_peak, heatmap, 0).flatten().topk(min(max_detections, heatmap.numel()))
        _, height, width = heatmap.shape
        labels, rows, columns = indices // (height * width), indices // width % height, indices % width
        boxes = _vote(heatmap, corners, labels, rows, columns) * stride
        keep = (scores > threshold) & boxes.isfinite().all(1)
        detections.append(Detections(boxes[keep], scores[keep], labels[keep]))
    return detections


def _vote(heatmap: Tensor, corners: Tensor, labels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Average each peak's box with those of nearby cells that overlap it well, weighted by their squared scores."""
    steps = torch.arange(-VOTE_RADIUS, VOTE_RADIUS + 1, device=heatmap.device)
    y = (rows[:, None, None] + steps[:, None]).clamp(0, heatmap.shape[1] - 1)
    x = (columns[:, None, None] + steps).clamp(0, heatmap.shape[2] - 1)
    votes = corners[y, x]  # (peaks, window, window, 4)
    intersection, union = intersection_and_union(votes, corners[rows, columns][:, None, None])
    weights = (heatmap[labels[:, None, None], y, x].square() * (intersection >= VOTE_IOU * union))[..., None]
    return (weights * votes).sum((1, 2)) / weights.sum((1, 2))


def _draw_gaussians(heatmap: Tensor, boxes: Tensor, labels: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a Gaussian into `heatmap` for each of `boxes`, (images, objects, 4) in cells. A label of -1 is padding.

    Return each cell's row of `values` and its loss weight. It belongs to the object whose Gaussian is highest there.
    """
    images, _, rows, columns = heatmap.shape
    centres, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    sigmas = (SIGMA_FRACTION * sides).clamp(min=MIN_SIGMA)
    across, down = (_gaussians_1d(centres[..., i], sigmas[..., i], count) for i, count in enumerate((columns, rows)))
    gaussians = (down * (labels >= 0)[..., None])[..., None] * across[..., None, :]  # (images, objects, rows, columns)
    heatmap.scatter_reduce_(1, labels.clamp(min=0)[..., None, None].expand_as(gaussians), gaussians, "amax")
    height, assigned_object = gaussians.max(1)
    weights = height * (height >= MIN_ASSIGNED_HEIGHT)
    is_assigned = assigned_object[:, None] == torch.arange(boxes.shape[1], device=boxes.device)[:, None, None]
    totals = (is_assigned * weights[:, None]).sum((2, 3))
    at = torch.arange(images, device=boxes.device)[:, None, None], assigned_object
    return values[at], weights / totals[at].clamp(min=EPSILON)


def _gaussians_1d(centres: Tensor, sigmas: Tensor, count: int) -> Tensor:
    """Return Gaussians along one axis, (..., count), each scaled to be exactly 1 in the cell of its centre."""
    # Kept off the borders between cells, so that one cell alone is the nearest.
    centres = centres.floor() + centres.frac().clamp(0.01, 0.99)
    squares = ((torch.arange(count, device=centres.device) + 0.5 - centres[..., None]) / sigmas[..., None]).square()
    # The floor keeps products of two Gaussians away from denormal numbers, which are slow.
    return (0.5 * (squares.amin(-1, keepdim=True) - squares)).clamp(min=-20).exp()
