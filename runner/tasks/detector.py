"""What detectors share: data, records, scores and pictures. A subclass adds `forward` and `detect`."""

import functools
import logging
from typing import Any, NamedTuple

from PIL.Image import Image
from torch import Tensor

from runner import InputError, Task
from runner.data.augment import Augment
from runner.data.detection import Batch, DetectionData, DetectionSet, Sample, collate
from runner.data.labels import Labels
from runner.data.sources import Source, open_source
from runner.errors import abridge, suggest
from runner.tasks.box_pictures import PICTURED, truth_and_predictions
from runner.tasks.box_scores import coco_scores

log = logging.getLogger(__name__)

REPORTED = 20  # problems of a split that are warnings; the rest are logged at debug level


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
        self._splits: dict[str, Labels | None] = {}

    def detect(self, images: Tensor) -> list[Detections]:
        """Find the objects in uint8 images of shape (batch, 3, height, width)."""
        raise NotImplementedError

    @classmethod
    def describe(cls, data: DetectionData) -> dict[str, Any]:
        source = open_source(data.root)
        found: set[str] = set()
        for split in ("train", "val"):
            labels = source.labels(split)
            if labels is None:
                raise InputError(f"data/root {data.root} has no {split} split. {source.remedy(split)}")
            if not labels.classes:
                why = f" ({abridge(labels.problems, 2)})" if labels.problems else ""
                raise InputError(f"The {split} split of {data.root} has no objects{why}. Add labelled images to it.")
            found.update(labels.classes)
        for name in data.classes:
            if name not in found:
                raise InputError(f"data/classes names {name}, which is not in {data.root}. {suggest(name, found)}")
        return {"classes": list(data.classes or sorted(found))}

    def dataset(self, split: str) -> DetectionSet | None:
        labels = self._labels(split)
        if labels is None:
            return None
        return DetectionSet(self._source, labels, self.data.size, self.augment if split == "train" else None)

    def fingerprint(self, split: str) -> str | None:
        labels = self._labels(split)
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
        images = [self._source.pixels(record["image"]) for record in records]
        return {"detections": truth_and_predictions(images, records, self.classes)}

    @functools.cached_property
    def _source(self) -> Source:
        return open_source(self.data.root)

    def _labels(self, split: str) -> Labels | None:
        if split not in self._splits:
            labels = self._source.labels(split)
            self._splits[split] = None if labels is None else self._in_own_classes(labels, split)
        return self._splits[split]

    def _in_own_classes(self, labels: Labels, split: str) -> Labels:
        where, problems = f"The {split} split of {self.data.root}", labels.problems
        unknown = [name for name in labels.classes if name not in self.classes]
        if unknown and len(unknown) == len(labels.classes):
            raise InputError(
                f"{where} has only {abridge(unknown)}, and the model detects {abridge(self.classes)}. "
                "Use data of those classes, or finetune with --ignore 'head.*'."
            )
        if unknown and not self.data.classes:
            problems = (f"left out the boxes of {abridge(unknown)}, which the model does not detect", *problems)
        if problems:
            _report(where, problems)
        return labels.select(self.classes)


@functools.cache  # a command may build its task several times
def _report(where: str, problems: tuple[str, ...]) -> None:
    for number, problem in enumerate(problems):
        log.log(logging.WARNING if number < REPORTED else logging.DEBUG, "%s: %s", where, problem)
    if len(problems) > REPORTED:
        log.warning("%s has %d more problems, which are logged at debug level", where, len(problems) - REPORTED)
