"""The part of CenterNet that serves its further heads: their labels, losses, records, scores, pictures and export."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from runner import Graph, InputError, draws_later
from runner.data import tables
from runner.data.detection.dataset import Batch, DetectionSet, ImageMetadata, Sample
from runner.data.detection.source import Splits
from runner.data.formats.kitti import camera_beside, read_camera
from runner.data.instances import Fields, Instances
from runner.data.labels import Labels
from runner.data.section import DetectionData
from runner.errors import suggest
from runner.tasks.centernet.heads.base import Head, Peaks
from runner.tasks.centernet.heads.box3d import Box3d
from runner.tasks.centernet.heads.interactions import Interactions
from runner.tasks.detector import Detections, Detector
from runner.tasks.detector.drawing import PICTURED, batch_threshold
from runner.tasks.detector.graph import with_fields
from runner.vision.draw.grid import PANEL_SIDE, image_grid, scaled, side_by_side, with_caption
from runner.vision.metrics.kitti import ERRORS

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[Head]] = {"box3d": Box3d, "interactions": Interactions}


def head_classes(named: Iterable[Any]) -> dict[str, type[Head]]:
    """The classes that `model/heads` has `named`, by the name of their weights."""
    classes: dict[str, type[Head]] = {}
    for item in named:
        if isinstance(item, str) and item not in BUILT_IN:
            hint = f"{suggest(item, BUILT_IN)} A head of your own is written file.py:Class."
            raise InputError(f"model/heads names {item}, which is no built-in head. {hint}")
        head = BUILT_IN[item] if isinstance(item, str) else item
        if not issubclass(head, Head):
            raise InputError(f"model/heads names {head.__name__}, which is no head. Derive it from runner.Head.")
        for method in ("loss", "decode"):
            if getattr(head, method) is getattr(Head, method):
                raise InputError(f"The head {head.__name__} has no {method} method. Add one; see runner.Head.")
        if head._name() in classes:
            raise InputError(f"model/heads has two heads of the name {head._name()}. Remove or rename one.")
        classes[head._name()] = head
    return classes


def describe_heads(heads: Mapping[str, type[Head]], data: DetectionData, classes: list[str]) -> dict[str, Any]:
    """The entry of a task's `info` for these `heads`, from the training split of `data` in these `classes`."""
    labels = Splits(data, classes).labels("train") if heads else None
    return {} if labels is None else {"heads": {name: head.describe(labels) for name, head in heads.items()}}


def merged(own: Mapping[str, Any], heads: Iterable[Mapping[str, Any]], kind: str) -> dict[str, Any]:
    """The detector's `own` entries of this `kind`, with those of its `heads`, none of which may replace another."""
    entries = dict(own)
    for more in heads:
        if taken := entries.keys() & more.keys():
            raise InputError(f"A head has the {kind} {min(taken)}, and that name is taken. Rename it.")
        entries |= more
    return entries


class WithHeads(Detector):
    """A detector with any number of `Head`s on one map of features. With none, it is a plain `Detector`."""

    lower_is_better = ERRORS
    _head_names: tuple[str, ...] = ()
    _camera_file: Path | None = None

    def configure_checks(self, datasets: Mapping[str, Any]) -> None:
        """Also refuse `datasets` that lack what a head learns."""
        super().configure_checks(datasets)
        for split, dataset in datasets.items():
            for head in self._heads if isinstance(dataset, DetectionSet) else ():
                head._check(dataset.labels, split)

    def fingerprint(self, split: str) -> str | None:
        """Hash the files and the boxes of `split`, and whatever else of its labels the heads read."""
        own, labels = super().fingerprint(split), self.splits.labels(split) if self._heads else None
        read = [name for head in self._heads for name in (*head._tables, *(tables.FIELD + n for n in head.needs))]
        return own if labels is None else hashlib.sha256(f"{own} {labels.digest(read)}".encode()).hexdigest()

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Compute the heads' scores of a split's `records`, and those of the boxes."""
        scores = merged({}, [*(head.score(records) for head in self._heads), super().score(records)], "score")
        return {name: value for name, value in scores.items() if "/" not in name} | scores  # the headlines come first

    def results(self, records: list[dict[str, Any]], split: str) -> list[dict[str, Any]]:
        """Convert the boxes of `records` to COCO's results format for `split`, which has no place for a head's."""
        if self._heads:
            log.warning("COCO's results hold only the boxes. `runner predict` writes all that the heads find.")
        return super().results(records, split)

    def configure_result_files(self, records: list[dict[str, Any]]) -> Mapping[str, str] | None:
        """Return KITTI's result files for `records`, if they have 3D boxes."""
        return next(filter(None, (head._result_files(records) for head in self._heads)), None)

    @draws_later
    def draw(self, batch: Batch) -> dict[str, functools.partial[Image]]:
        """Draw the first images of `batch`, with a further picture for each head."""
        records = self.predict(batch)
        images, threshold = self._drawings(batch, records), batch_threshold(records, self.classes)
        for name, head in zip(self._head_names, self._heads, strict=True):
            rows = [side_by_side(self._panels(head, record, threshold)) for record in records[:PICTURED]]
            images[name] = functools.partial(image_grid, rows, columns=1)
        return images

    def read_image(self, image: Image, name: str) -> Sample:
        """Make an unlabelled sample of `image`. For 3D boxes, its camera is looked for beside the file `name`."""
        sample, metadata = super().read_image(image, name)
        if any(isinstance(head, Box3d) for head in self._heads):
            own = camera_beside(Path(name))
            if (camera := self._camera if own is None else own) is not None:
                metadata = dataclasses.replace(
                    metadata, annotations=tables.Annotations(name, {tables.CAMERA: camera[None]})
                )
        return sample, metadata

    def annotate(self, image: Image, record: dict[str, Any], scores: Mapping[str, float]) -> Image:
        """Return a copy of `image` with the objects of `record` that reach the threshold in the validation `scores`."""
        image = super().annotate(image, record, scores)
        for head in self._heads:
            image = head.annotate(image, record, _reaching(record, self._drawing_threshold(scores)), 1)
        return image

    def graph(self) -> Graph:
        """Describe the ONNX export, which has an output for each of the heads' fields."""
        if not self._heads:
            return super().graph()
        settings = {key: value for head in self._heads for key, value in head._settings().items()}
        settings["values"] = {name: texts for head in self._heads for name, texts in head.values.items()}
        settings["camera"] = None if self._camera is None else self._camera.tolist()
        return with_fields(super().graph(), settings)

    @property
    def _heads(self) -> list[Head]:
        return [getattr(self, f"head_{name}") for name in self._head_names]

    @functools.cached_property
    def _camera(self) -> Any:
        return self._camera_file and read_camera(self._camera_file)

    def _add_heads(self, heads: Mapping[str, type[Head]], width: int, stride: int, info: Mapping[str, Any]) -> None:
        """Build the `heads` last, so that the other weights start as they would without them."""
        if self.data.tile and "interactions" in heads:
            raise InputError("An interaction may span several tiles, so that head takes no data/tile. Remove one.")
        for name, head in heads.items():
            if name not in info.get("heads", {}):
                raise InputError(f"This model was trained without the head {name}. `runner finetune` can add it.")
            self.add_module(
                f"head_{name}", head(width=width, stride=stride, classes=self.classes, info=info["heads"][name])
            )
        self._head_names = tuple(heads)
        for built in self._heads:
            built._reported = [self.classes[index] for index in self._reported]

    def _head_losses(self, own: Mapping[str, Tensor], features: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The boxes' `own` terms, and those of the heads. These run in float32, which geometry needs."""
        with torch.autocast(features.device.type, enabled=False):
            terms = [head.loss(features.float(), Instances.from_batch(batch)) for head in self._heads]
        return merged(own, terms, "loss term")

    def _with_fields(self, found: Sequence[Detections], features: Tensor) -> list[Instances]:
        """What was `found` in each image, with the fields that the heads read from its `features`."""
        results = []
        for index, (boxes, scores, labels) in enumerate(found):
            objects, own = Instances(boxes, labels, scores), features[index : index + 1].float()
            peaks = Peaks(torch.zeros_like(labels), (boxes[:, :2] + boxes[:, 2:]) / 2, objects, self._heads[0].stride)
            with torch.autocast(features.device.type, enabled=False):
                fields = merged({}, [head.decode(own, peaks) for head in self._heads], "field")
            results.append(dataclasses.replace(objects, fields=fields))
        return results

    def _fields(self, labels: Labels, index: int) -> Fields:
        fields = dict(super()._fields(labels, index))
        for head in self._heads:
            fields |= head._fields(labels.annotations(index))
        return fields

    def _finish(self, record: dict[str, Any], metadata: ImageMetadata) -> None:
        for head in self._heads:
            head._finish(record, metadata.annotations)
        super()._finish(record, metadata)

    def _panels(self, head: Head, record: Mapping[str, Any], threshold: float) -> list[Image]:
        pixels, truth, shown = self.splits.source.pixels(record["image"]), record["truth"], _reaching(record, threshold)
        zoom = PANEL_SIDE / (pixels.shape[0] * pixels.shape[1]) ** 0.5
        image, objects = scaled(pixels, zoom), [i for i, is_crowd in enumerate(truth["crowd"]) if not is_crowd]
        return [
            with_caption(head.annotate(image, truth, objects, zoom), f"truth: {record['image'][-55:]}"),
            with_caption(head.annotate(image, record, shown, zoom), f"predicted, score {threshold:.2f} or more"),
            *head._beside(record, shown),
        ]


def _reaching(record: Mapping[str, Any], threshold: float) -> list[int]:
    return [index for index, score in enumerate(record["scores"]) if score >= threshold]
