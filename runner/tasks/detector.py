"""What detectors share: data, records, scores and pictures. A subclass adds `forward` and `detect`."""

from typing import Any, NamedTuple

from PIL.Image import Image
from torch import Tensor

from runner import Task
from runner.data.augment import Augment
from runner.data.detection import Batch, DetectionSet, Sample, collate
from runner.data.section import DetectionData
from runner.data.splits import Splits, find_classes
from runner.tasks.box_pictures import PICTURED, truth_and_predictions
from runner.tasks.box_scores import coco_scores


class Detections(NamedTuple):
    """The objects found in one image, best first."""

    boxes: Tensor  # float32 (objects, 4), corners in the input's pixels
    scores: Tensor
    labels: Tensor


class Detector(Task):
    metric = "map"

    def __init__(self, data: DetectionData, augment: Augment, info: dict[str, Any]) -> None:
        super().__init__()
        self.data = data
        self.augment = augment
        self.classes: list[str] = list(info["classes"])
        self.splits = Splits(data, self.classes)

    def detect(self, images: Tensor) -> list[Detections]:
        """Find the objects in uint8 images of shape (batch, 3, height, width)."""
        raise NotImplementedError

    def confidence_maps(self, images: Tensor) -> dict[str, Tensor]:
        """Named maps from 0 to 1, each (batch, rows, columns) over the whole input, to be drawn on top of it."""
        return {}

    @classmethod
    def describe(cls, data: DetectionData) -> dict[str, Any]:
        return {"classes": find_classes(data)}

    def dataset(self, split: str) -> DetectionSet | None:
        labels = self.splits.labels(split)
        if labels is None:
            return None
        return DetectionSet(self.splits.source, labels, self.data, self.augment if split == "train" else None)

    def fingerprint(self, split: str) -> str | None:
        labels = self.splits.labels(split)
        return None if labels is None else labels.digest()

    def collate(self, samples: list[Sample], step: int | None) -> Batch:
        return collate(samples)

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        height, width = batch["images"].shape[2:]
        return [
            {
                "image": original.name,
                "width": original.size[0],
                "height": original.size[1],
                "boxes": original.restore(found.boxes, (width, height)).tolist(),
                "scores": found.scores.tolist(),
                "labels": [self.classes[i] for i in found.labels.tolist()],
                "truth": {
                    "boxes": original.boxes.tolist(),
                    "labels": [self.classes[i] for i in original.labels],
                    "difficult": original.difficult.tolist(),
                },
            }
            for original, found in zip(batch["originals"], self.detect(batch["images"]), strict=True)
        ]

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        return coco_scores(records, self.classes)

    def draw(self, batch: Batch) -> dict[str, Image]:
        records = self.predict(batch)[:PICTURED]
        images = [self.splits.source.pixels(record["image"]) for record in records]
        return {"detections": truth_and_predictions(images, records, self.classes)}
