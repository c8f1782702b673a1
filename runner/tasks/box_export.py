"""A detector as a graph from one image to its detections."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from runner.tasks.detector import Detector

CLEAR_MARGIN = 0.002  # a score this near the cut-off may be kept by one runtime and dropped by the other


class DetectionGraph(nn.Module):
    def __init__(self, detector: "Detector") -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector.detect(image)[0])


def detection_errors(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Tensor:
    """For each detection of either side, how far off the other's nearest is, in score plus relative corners.

    Near-equal scores may swap places between runtimes, so the lists cannot be compared row by row.
    """
    lowest = min((float(side[1].min()) for side in (expected, actual) if len(side[1])), default=0.0)
    errors = []
    for (boxes, scores, labels), (other_boxes, other_scores, other_labels) in ((expected, actual), (actual, expected)):
        if not len(other_scores):
            errors.append(torch.ones(len(scores)))
            continue
        sizes = (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True).clamp(min=1)
        distances = (boxes[:, None] - other_boxes).abs().amax(2) / sizes + (scores[:, None] - other_scores).abs()
        nearest = (distances + (labels[:, None] != other_labels)).amin(1)
        errors.append(nearest[(scores > lowest + CLEAR_MARGIN) | (nearest < CLEAR_MARGIN / 10)])
    return torch.cat(errors)
