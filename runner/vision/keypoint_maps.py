"""The targets, loss and decoding of keypoint heatmaps. A heatmap is a softmax over all of its cells.

Points are in cells here, where (0, 0) is the map's top left corner and the first cell's centre is (0.5, 0.5).
"""

import math

import torch
from torch import Tensor


def gaussians(points: Tensor, rows: int, columns: int, sigma: float) -> Tensor:
    """Return target heatmaps, (batch, points, rows, columns), that each sum to 1.

    Args:
        points: The Gaussians' centres, (batch, points, 2) in cells.
        rows: The maps' height in cells.
        columns: The maps' width in cells.
        sigma: The standard deviation in cells.
    """
    across, down = ((-0.5 * (offsets / sigma).square()).softmax(-1) for offsets in _offsets(points, rows, columns))
    return down[..., :, None] * across[..., None, :]


def loss(logits: Tensor, points: Tensor, labelled: Tensor, sigma: float) -> Tensor:
    """Compute the KL divergence from the target heatmaps: a mean over each sample's labelled points, then over samples.

    Args:
        logits: The predictions, (batch, points, rows, columns).
        points: The ground truth, (batch, points, 2) in cells.
        labelled: Which points count, bool (batch, points).
        sigma: The targets' standard deviation in cells.
    """
    target = gaussians(points, logits.shape[2], logits.shape[3], sigma).flatten(2)
    divergence = (torch.xlogy(target, target) - target * logits.flatten(2).log_softmax(2)).sum(2)
    return ((divergence * labelled).sum(1) / labelled.sum(1).clamp(min=1)).mean()


def probabilities(logits: Tensor) -> Tensor:
    """Turn `logits`, (batch, points, rows, columns), into heatmaps by a softmax over each map's cells."""
    return logits.flatten(2).softmax(2).view_as(logits)


def decode(maps: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """Return the points, (batch, points, 2) in cells, and the scores, (batch, points), of the heatmaps `maps`.

    A point is the centre of mass within 3 `sigma` of the peak. Its score is the share of the mass that lies there.
    """
    rows, columns = maps.shape[2:]
    peak = maps.flatten(2).argmax(2)
    peaks = torch.stack([peak % columns, peak // columns], 2) + 0.5
    across, down = _offsets(peaks, rows, columns)
    radius = math.ceil(3 * sigma)
    near = maps * (down.abs() <= radius)[..., :, None] * (across.abs() <= radius)[..., None, :]
    mass = near.sum((2, 3))
    shifts = torch.stack([(near.sum(2) * across).sum(2), (near.sum(3) * down).sum(2)], 2)
    return peaks + shifts / mass[..., None], mass.clamp(max=1)


def _offsets(points: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Return the signed distances from each point to the centre of every column, and of every row."""
    across, down = (torch.arange(count, device=points.device) + 0.5 for count in (columns, rows))
    return across - points[..., :1], down - points[..., 1:]
