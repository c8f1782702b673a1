"""The base class of the detectors, with their data, records, scores, drawing and ONNX export."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn

from runner import Graph, InputError, Task, draws_later
from runner.data.augment import Augment
from runner.data.decoding import Decoder, ImageCache
from runner.data.detection.checks import check_detection_data
from runner.data.detection.dataset import (
    Batch,
    DetectionSet,
    ImageMetadata,
    Sample,
    collate,
    ground_truth,
    required_resolution,
    unlabelled,
)
from runner.data.detection.own_transform import OwnTransform
from runner.data.detection.source import Splits, find_classes
from runner.data.instances import Fields, Instances, as_lists, flaw
from runner.data.labels import Labels, with_ignored
from runner.data.section import DetectionData
from runner.data.transforms import Size
from runner.errors import abridge
from runner.tasks.detector.drawing import draw_confidence, draw_first_images, draw_split
from runner.tasks.detector.graph import UNTUNED_THRESHOLD, detection_graph
from runner.tasks.detector.inference import find_objects, mean_features
from runner.tasks.detector.records import as_record, reported_objects
from runner.vision.draw.boxes import with_detections
from runner.vision.metrics.box_matching import match
from runner.vision.metrics.boxes import (
    MAX_DETECTIONS,
    coco_results,
    detection_limit,
    detection_scores,
)
from runner.vision.metrics.operating_points import at_thresholds, by_class
from runner.vision.uses import Uses, chosen_classes, common_uses

log = logging.getLogger(__name__)


class Detections(NamedTuple):
    """The objects found in one image, best first. `detect` may return it in place of `Instances`."""

    boxes: Tensor  # float32 (objects, 4), corners in the input's pixels
    scores: Tensor  # (objects,), from 0 to 1
    labels: Tensor  # int64 (objects,), indices into the detector's classes


class Detector(Task):
    """The base class of object detectors. A subclass builds a network and defines `forward` and `detect`.

    It is a `Task` with the label readers, augmentation, tiles, mAP, pictures, `predict` and `export` built in. A
    subclass passes on the constructor's arguments, which is simplest with `**sections`:

        class Grid(runner.Detector):
            def __init__(self, width: int = 32, **sections):
                super().__init__(**sections)
                self.head = nn.Conv2d(width, len(self.classes) + 4, 1)

    `data` and `augment` are the config's sections of those names, and become attributes. `info` is what `describe`
    returned, and gives `self.classes`, the class names. The constructor reads no data, so a trained detector can
    predict without its data set.
    """

    metric = "map"
    """The default of `eval/metric`."""

    _augments = True  # false while `evaluation_dataset` opens a subclass's wrapper
    _least_score: float | None = None  # what `configure_threshold` was given
    _least_scores: list[float] | None = None  # of each class, from `configure_operating_point`

    def __init__(self, data: DetectionData, augment: Augment, info: dict[str, Any]) -> None:
        super().__init__()
        self.data = data
        self.augment = augment
        self.classes: list[str] = list(info["classes"])
        self.splits = Splits(data, self.classes)
        self.image_cache = ImageCache()
        self._reported = [self.classes.index(name) for name in chosen_classes(data.classes, self.classes)]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the named loss terms of `batch`, each a scalar tensor.

        `batch["images"]` is uint8 (batch, 3, height, width), and `Instances.from_batch(batch)` gives their objects.
        """
        raise NotImplementedError

    def detect(self, images: Tensor) -> Sequence[Instances | Detections]:
        """Find the objects in `images`, uint8 (batch, 3, height, width).

        Return an `Instances` for each image, with scores, and with boxes in the pixels of `images`. For mAP, keep
        boxes of low score too.
        """
        raise NotImplementedError

    def configure_fields(self, image: str, objects: Instances) -> Fields:
        """Return further labels of the `objects` in the data set's file `image`, by name. By default there are none.

        Each is a tensor or a `Field`, with a row for each object, in the original image's pixels. Every image must get
        the same names.
        """
        return {}

    def configure_threshold(self, threshold: float) -> None:
        """Report only the boxes that score above `threshold`."""
        self._least_score = threshold

    def configure_operating_point(self, thresholds: Mapping[str, float]) -> None:
        """Report only the boxes that reach their class's threshold among `thresholds`."""
        self._least_scores = by_class(thresholds, self.classes)

    def configure_operating_scores(
        self, records: list[dict[str, Any]], thresholds: Mapping[str, float]
    ) -> dict[str, float]:
        """Compute precision, recall and F1 from `records`, at the `thresholds` that were chosen on `val`."""
        found = at_thresholds(match(records, self.classes), by_class(thresholds, self.classes))
        return {f"{name}_at_val": value for name, value in (found | {"threshold": thresholds["threshold"]}).items()}

    def confidence_maps(self, images: Tensor) -> dict[str, Tensor]:
        """Return named heatmaps for `draw` to lay over `images`, uint8 (batch, 3, height, width). By default none.

        Each is (batch, rows, columns), covers the whole input, and has values from 0 to 1.
        """
        return {}

    def greatest_size(self) -> Size:
        """Return the largest input size of any sample, in pixels. It limits how much smaller a JPEG may be decoded."""
        return self.data.size

    @classmethod
    def describe(cls, data: DetectionData) -> dict[str, Any]:
        """Find the class names of `data`. The constructor receives them in `info`."""
        return {"classes": find_classes(data)}

    def dataset(self, split: str) -> DetectionSet | None:
        """Return the data set of `split`, or None if the data has no such split. Only `train` is augmented."""
        labels = self.splits.labels(split)
        if labels is None:
            return None
        # Every split is decoded at training's resolution, so that evaluation sees pixels like those of training.
        required = required_resolution(labels, self.greatest_size(), self.data.fit, self.augment, self.data.tile)
        decoder = Decoder.of(required, split, self.image_cache, self.cache_bytes)
        augment, transform = self.augment if split == "train" and self._augments else None, None
        if augment and augment.own_transform is not None:
            transform = OwnTransform(augment.own_transform, len(self.classes), self.data.fit, augment.min_visible)
        return DetectionSet(self.splits.source, labels, self.data, augment, decoder, transform, self._fields)

    def evaluation_dataset(self, split: str) -> DetectionSet | None:
        """Return `split` without augmentation, or None if the data has no such split.

        If a subclass wraps the data set of `train` and not that of `val`, the wrapper is for training, and is left
        off. Any other wrapper is kept, around samples that are not augmented.
        """
        found = self.dataset(split)
        if isinstance(found, DetectionSet):
            return dataclasses.replace(found, augment=None, data=self.data)
        if found is None or split != "train":
            return found
        self._augments = False
        try:
            is_for_training = isinstance(self.dataset("val"), DetectionSet)
            return Detector.dataset(self, split) if is_for_training else self.dataset(split)
        finally:
            del self._augments

    def sample_names(self, split: str) -> list[str] | None:
        """Return the names of the image files of `split`, or None if a subclass wraps its data set."""
        found = self.embedding_dataset(split)
        return found.labels.names.tolist() if isinstance(found, DetectionSet) else None

    def embed(self, batch: Batch) -> Tensor:
        """Return a row for each image of `batch`: the mean of the last feature map of the module `self.backbone`."""
        if not isinstance(backbone := getattr(self, "backbone", None), nn.Module):
            raise InputError(
                f"{type(self).__name__} has no features. Give it a `backbone` or an `embed(batch)` method."
            )
        return mean_features(self.detect, backbone, batch)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return a group for each child module that has parameters, such as `backbone`, `neck` and `head`."""
        return {name: parameters for name, child in self.named_children() if (parameters := list(child.parameters()))}

    def configure_uses(self) -> Uses:
        """Say where the keys of `data` and `augment` have an effect."""
        uses = common_uses(Augment, "format", "splits", "sha256", "iscrowd")
        if not self.augment.blur:
            uses["augment/blur_sigma"] = ()
        if self.data.tile is None:
            uses["data/tile_overlap"] = ()
        if not self.augment.rotation:
            uses["augment/outline"] = ()
        return uses

    def configure_checks(self, datasets: Mapping[str, Any]) -> None:
        """Refuse `datasets` with damaged images or nothing to find, and mention the data's other problems."""
        if any(isinstance(dataset, DetectionSet) for dataset in datasets.values()):
            most = getattr(getattr(self, "settings", None), "max_detections", None)
            check_detection_data(self.splits, list(datasets), most)

    def configure_scoring(self) -> dict[str, Any]:
        """Return how many detections of a class `map` counts in an image of `val`, if that is more than COCO's 100."""
        limit = MAX_DETECTIONS[-1]
        with suppress(InputError):  # a subclass may bring data of its own
            if (labels := self.splits.labels("val")) is not None:
                limit = detection_limit(labels.most_objects(of_one_class=True))
        return {"detections": limit} if limit > MAX_DETECTIONS[-1] else {}

    def fingerprint(self, split: str) -> str | None:
        """Hash the file names, file sizes, boxes and fields of `split`, or return None if there is no such split."""
        labels = self.splits.labels(split)
        if labels is None or not self._has_fields:
            return None if labels is None else labels.digest()
        digest = hashlib.sha256(labels.digest().encode())
        for index in range(len(labels)):
            digest.update(repr(as_lists(Detector._fields(self, labels, index))).encode())
        return digest.hexdigest()

    def collate(self, samples: list[Sample], step: int | None) -> Batch:
        """Stack `samples` into a batch. `step` is unused here, but lets a subclass vary the batch over training."""
        return collate(samples)

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        """Return a record for each image of `batch`, with its `boxes`, `scores` and `labels`.

        Boxes are corners in the original image's pixels. An image from a data set also has its `image_id`, and its
        ground truth under `truth`. Any fields are under `fields`, there too.
        """
        found = find_objects(self.detect, batch, len(self.classes))
        return [self._record(*pair) for pair in zip(batch["originals"], found, strict=True)]

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Compute COCO and Pascal VOC mAP from a split's `records`, and precision and recall at the best threshold."""
        return detection_scores(records, self.classes)

    def results(self, records: list[dict[str, Any]], split: str) -> list[dict[str, Any]]:
        """Convert `records` to COCO's results format, with the category ids that `split` uses."""
        labels = self.splits.labels(split)
        assert labels is not None
        if lacking := sorted({name for record in records for name in record["labels"]} - labels.category_ids.keys()):
            log.warning("The detections of %s are left out, as %s has no id for them.", abridge(lacking), split)
        if not (results := coco_results(records, labels.category_ids)):
            log.warning("No detection scores above model/threshold, and pycocotools cannot load an empty list.")
        return results

    @draws_later
    def draw(self, batch: Batch) -> dict[str, functools.partial[Image]]:
        """Draw the first images of `batch`: the ground truth beside the detections, and any confidence maps."""
        return self._drawings(batch, self.predict(batch))

    def _drawings(self, batch: Batch, records: Sequence[dict[str, Any]]) -> dict[str, functools.partial[Image]]:
        images = {"detections": draw_first_images(self.splits.source, records, self.classes)}
        return images | draw_confidence(batch, self.confidence_maps)

    @draws_later
    def draw_scores(self, records: list[dict[str, Any]]) -> dict[str, functools.partial[Image]]:
        """Draw the precision-recall curves of `records`, their confusion matrix, and the images with most errors."""
        return draw_split(self.splits.source, records, self.classes)

    def read_image(self, image: Image, name: str) -> Sample:
        """Make an unlabelled sample of `image`. Its record will carry `name`."""
        return unlabelled(np.array(image), name, self.data)

    def annotate(self, image: Image, record: dict[str, Any], scores: Mapping[str, float]) -> Image:
        """Return a copy of `image` with the boxes of `record` that reach the threshold in the validation `scores`."""
        return with_detections(image, record, self.classes, self._drawing_threshold(scores))

    def graph(self) -> Graph:
        """Describe the ONNX export: uint8 images of `data/size` in, and their boxes, scores and labels out."""
        return detection_graph(self, self.data, self.classes, self._reported)

    def _drawing_threshold(self, scores: Mapping[str, float]) -> float:
        threshold = scores.get("threshold")
        return self._untuned_threshold if threshold is None else threshold

    @functools.cached_property
    def _untuned_threshold(self) -> float:
        """The threshold to draw with where none was measured. Its first use is logged."""
        log.info(
            "No best threshold was measured for these weights and settings, so the copies show the boxes that score "
            "%g or more. --threshold chooses another.",
            UNTUNED_THRESHOLD,
        )
        return UNTUNED_THRESHOLD

    @property
    def _has_fields(self) -> bool:
        return type(self).configure_fields is not Detector.configure_fields

    def _fields(self, labels: Labels, index: int) -> Fields:
        """The fields of the objects in image `index` of `labels`."""
        if not self._has_fields:
            return {}
        image, objects = str(labels.names[index]), ground_truth(labels, index)
        fields = self.configure_fields(image, objects)
        if problem := flaw(dataclasses.replace(objects, fields=fields), len(self.classes)):
            raise InputError(f"In what configure_fields returned for {image}, {problem}.")
        return fields

    def _record(self, metadata: ImageMetadata, found: Instances) -> dict[str, Any]:
        """Make one image's record, leaving out the classes that `data/classes` does not name."""
        kept = reported_objects(found, self._reported, self._least_score, self._least_scores)
        record = as_record(metadata, kept, self.classes)
        self._finish(record, metadata)
        return record

    def _finish(self, record: dict[str, Any], metadata: ImageMetadata) -> None:
        if "truth" in record:
            with_ignored(record["truth"], metadata.annotations.ignored, self.classes)
