"""Image classification: a backbone and a linear head."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from pydantic import Field, field_validator
from torch import Tensor, nn
from torch.nn import functional as F

from runner import Graph, InputError, draws_later
from runner.data.classification import Batch, ClassificationSet, Sample, as_input, required_resolution
from runner.data.decoding import Decoder, ImageCache
from runner.data.formats.class_folders import ClassFolders, find_classes
from runner.data.labels import UNLABELLED
from runner.data.section import FolderData, assignments
from runner.data.views import ViewAugment, open_image
from runner.errors import suggest
from runner.vision.backbone_task import BackboneTask, describe_backbone
from runner.vision.draw.grid import RIGHT_COLOUR, WRONG_COLOUR, image_grid, thumbnail, with_caption, with_text
from runner.vision.encoders import EncoderModel, backbone_and_head, encoder
from runner.vision.graphs import classifier_graph
from runner.vision.metrics.classes import TOP_K, classification_scores, confusion, most_confident_errors
from runner.vision.uses import Uses, chosen_classes, common_uses, unused_width

BALANCED = ("balanced",)
PICTURED, COLUMNS = 12, 6  # images shown in an image grid, and in each row of it
ANNOTATED = 3  # classes that `annotate` writes on an image


class ClassifyModel(EncoderModel):
    """The network and its loss."""

    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the backbone's features that is dropped in training."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each target that is spread evenly over all classes."""
    class_weights: tuple[str, ...] = ()
    """`balanced`, so that every class counts alike in the loss, or weights as in `hat=2, skirt=3`; the rest weigh 1."""
    mirror: bool = False
    """Predict from the mean of the logits of an image and of its mirror image, which takes 2 passes."""

    @field_validator("class_weights")
    @classmethod
    def _named_weights(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        """Normalise the spelling and order, so that equal choices give equal run ids."""
        if tuple(entry.lower() for entry in entries) == BALANCED:
            return BALANCED
        weights: dict[str, float] = {}
        for entry in assignments(entries):
            name, _, text = entry.rpartition("=")
            try:
                weight = float(text)
            except ValueError:
                weight = math.nan
            if not name or not 0 <= weight < math.inf:
                raise ValueError(f"write balanced, or CLASS=WEIGHT with a weight of 0 or more, not {entry!r}")
            if name in weights:
                raise ValueError(f"name {name} only once")
            weights[name] = weight
        return tuple(f"{name}={weights[name]}" for name in sorted(weights))


class Classify(BackboneTask):
    """An image classifier: a backbone and a linear head, trained with cross-entropy.

    Args:
        data: The `data` section.
        model: The `model` section.
        augment: The `augment` section.
        info: What `describe` returned: the class names, and the number of training images of each.
    """

    metric = "accuracy"
    loss_weights: ClassVar[Mapping[str, float]] = {"class": 1.0}
    channels_last = True
    class_weights: Tensor

    def __init__(self, data: FolderData, model: ClassifyModel, augment: ViewAugment, info: dict[str, Any]) -> None:
        super().__init__()
        self.data, self.settings, self.augment = data, model, augment
        self.classes: list[str] = list(info["classes"])
        self._reported = chosen_classes(data.classes, self.classes)
        if len(self._reported) == 1 < len(self.classes):
            raise InputError(f"data/classes leaves only {self._reported[0]} to choose from. Name two or more.")
        self.folders = ClassFolders(data, self._reported)
        self.image_cache = ImageCache()
        weights = _class_weights(model.class_weights, self.classes, info["counts"])
        self.register_buffer("class_weights", torch.tensor(weights), persistent=False)
        self.backbone = encoder(model, data.size, info)
        self.head = nn.Linear(self.backbone.length, len(self.classes))
        # A head that starts near zero sends no noisy gradients into pretrained weights.
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.bias)

    @classmethod
    def describe(cls, data: FolderData, model: ClassifyModel | None = None) -> dict[str, Any]:
        """Find the class names of `data`, count each one's training images, and describe the backbone of `model`."""
        classes = find_classes(data)
        photos = ClassFolders(data, classes).photos("train")
        assert photos is not None
        counts = np.bincount(photos.class_ids, minlength=len(classes)).tolist()
        return {"classes": classes, "counts": counts} | describe_backbone(model)

    def load_pretrained(self) -> None:
        """Load the backbone's published weights, if `model/pretrained` asks for them."""
        if self.settings.pretrained:
            self.backbone.load_pretrained()

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        """Return the groups `backbone` and `head`, for `[optim.backbone]` and `[optim.head]`."""
        return backbone_and_head(self)

    def configure_uses(self) -> Uses:
        """Say where each key has an effect."""
        own: Uses = {
            "model/dropout": ("train",),
            "model/label_smoothing": ("loss",),
            "model/class_weights": ("loss",),
            "model/mirror": ("eval", "predict"),
        }
        return common_uses(ViewAugment, "test_share", "val_share") | unused_width(self.settings) | own

    def dataset(self, split: str) -> ClassificationSet | None:
        """Return the data set of `split`, or None if the data has no such split. Only `train` is augmented."""
        return self._image_set(split, self.augment if split == "train" else None)

    def evaluation_dataset(self, split: str) -> ClassificationSet | None:
        """Return `split` without augmentation, or None if the data has no such split."""
        return self._image_set(split, None)

    def sample_names(self, split: str) -> Sequence[str]:
        """List the paths of the images of `split`, relative to `data/root`."""
        photos = self.folders.photos(split)
        return [] if photos is None else [str(name) for name in photos.names]

    def fingerprint(self, split: str) -> str | None:
        """Hash the file names, file sizes and classes of `split`, or return None if there is no such split."""
        return self.folders.fingerprint(split)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the weighted cross-entropy of `batch` as the term `class`, and log its accuracy."""
        features = F.dropout(self.backbone.features(batch["image"]), self.settings.dropout, self.training)
        logits, labels = self.head(features).float(), batch["label"]
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.settings.label_smoothing)
        # torch's own `weight` divides by the batch's total weight, so micro-batches would not add up to the batch.
        return {"class": (losses * self.class_weights[labels]).mean()}

    def embed(self, batch: Batch) -> Tensor:
        """Return the backbone's features of `batch`, (batch, features), which are the head's input."""
        return self.backbone.features(batch["image"]).float()

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """Return the class probabilities, (batch, classes), of `images`, uint8 (batch, 3, height, width).

        Those of the classes that `data/classes` leaves out are 0, and the others add up to 1.
        """
        views = [images, images.flip(3)] if self.settings.mirror else [images]
        logits = torch.stack([self.head(self.backbone.features(view)).float() for view in views]).mean(0)
        if len(self._reported) < len(self.classes):
            logits = logits + logits.new_tensor([0 if name in self._reported else -math.inf for name in self.classes])
        return logits.softmax(1)

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        """Return a record for each image of `batch`: its `label`, and the five likeliest `labels` with their `scores`.

        A labelled image also has its true class under `truth`.
        """
        probabilities, names = self.probabilities(batch["image"]), self._reported
        if len(names) < len(self.classes):
            probabilities = probabilities[:, [self.classes.index(name) for name in names]]
        top = probabilities.topk(min(TOP_K, len(names)))
        rows = zip(batch["name"], top.indices.tolist(), top.values.tolist(), batch["label"].tolist(), strict=True)
        return [
            {"image": name, "label": names[ids[0]], "labels": [names[i] for i in ids], "scores": scores}
            | ({} if label == UNLABELLED else {"truth": self.classes[label]})
            for name, ids, scores, label in rows
        ]

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Compute the accuracy, top-5 accuracy and each class's recall from a split's `records`."""
        return classification_scores(records, self.classes)

    def draw(self, batch: Batch) -> dict[str, Image]:
        """Draw the first images of `batch`, each captioned with its predicted and its true class."""
        return {"predictions": _draw_predictions(batch["image"][:PICTURED], self.predict(batch)[:PICTURED])}

    @draws_later
    def draw_scores(self, records: list[dict[str, Any]]) -> dict[str, functools.partial[Image]]:
        """Draw the confusion matrix of `records`, and their most confident errors."""
        from runner.vision.draw import charts  # matplotlib is slow to import

        counts, names = confusion(records, self._reported)
        title = f"Accuracy {self.score(records)['accuracy']:.3f} on {len(records)} images"
        drawn = {"confusion": functools.partial(charts.confusion_matrix, counts, names, names, title)}
        if worst := most_confident_errors(records)[:PICTURED]:
            images = [as_input(open_image(self.data.root / record["image"]), self.data) for record in worst]
            drawn["worst"] = functools.partial(_draw_predictions, images, worst)
        return drawn

    def read_image(self, image: Image, name: str) -> Sample:
        """Make an unlabelled sample of `image`. Its record will carry `name`."""
        return Sample(image=as_input(image, self.data), label=UNLABELLED, name=name)

    def annotate(self, image: Image, record: dict[str, Any], scores: Mapping[str, float]) -> Image:
        """Return a copy of `image` with the likeliest classes of `record` written on it. `scores` is unused."""
        lines = [f"{name} {score:.2f}" for name, score in zip(record["labels"], record["scores"], strict=True)]
        return with_text(image, lines[:ANNOTATED])

    def graph(self) -> Graph:
        """Describe the ONNX export: uint8 images of `data/size` in, and their class probabilities out."""
        return classifier_graph(self, self._reported)

    def _image_set(self, split: str, augment: ViewAugment | None) -> ClassificationSet | None:
        if (photos := self.folders.photos(split)) is None:
            return None
        head_rows = np.array([self.classes.index(name) for name in self._reported])
        photos = dataclasses.replace(photos, class_ids=head_rows[photos.class_ids])
        required = required_resolution(photos, self.data, self.augment)
        decoder = Decoder.of(required, split, self.image_cache, self.cache_bytes)
        return ClassificationSet(photos, self.data, augment, decoder)


def _class_weights(entries: tuple[str, ...], classes: Sequence[str], counts: Sequence[int]) -> list[float]:
    """Return each class's loss weight, from the entries of `model/class_weights` and the training `counts`."""
    if entries == BALANCED:  # their mean over the training images is 1, so the loss keeps its scale
        share = sum(counts) / sum(count > 0 for count in counts)
        return [share / max(count, 1) for count in counts]
    given = {name: float(weight) for name, _, weight in (entry.rpartition("=") for entry in entries)}
    for name in given:
        if name not in classes:
            raise InputError(f"model/class_weights names {name}, which is no class. {suggest(name, classes)}")
    if not any(weights := [given.get(name, 1.0) for name in classes]):
        raise InputError("model/class_weights are all 0, so nothing could be learnt. Give some class a weight.")
    return weights


def _draw_predictions(images: Iterable[Tensor], records: Sequence[dict[str, Any]]) -> Image:
    panels = []
    for image, record in zip(images, records, strict=True):
        text_colour = RIGHT_COLOUR if record["label"] == record["truth"] else WRONG_COLOUR
        panel = with_caption(thumbnail(image), f"{record['label'][:20]} {record['scores'][0]:.2f}", text_colour)
        panels.append(with_caption(panel, f"true: {record['truth'][:20]}"))
    return image_grid(panels, min(COLUMNS, len(panels)))
