"""YOLOv2: anchor boxes on a grid (Redmon and Farhadi, "YOLO9000: Better, Faster, Stronger", 2017)."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from runner import InputError, Section
from runner.data.augment import Augment, Fraction, Zooms
from runner.data.detection.anchors import fit_anchors
from runner.data.detection.dataset import Batch, DetectionSet, Sample
from runner.data.detection.source import Splits
from runner.data.section import DetectionData
from runner.data.transforms import Size, placement, stretch
from runner.tasks.detector import Detections, Detector
from runner.tasks.yolo2.darknet import DARKNET19, TINY, Darknet19, Passthrough, SingleMapNeck, Tiny, scaled_channels
from runner.tasks.yolo2.maps import Maps, decode, losses, read_maps
from runner.vision.backbone_task import BackboneTask, describe_backbone, published_backbone
from runner.vision.backbones import Backbone, TimmBackbone
from runner.vision.uses import Uses

PRIOR_SCORE = 0.02  # every anchor's confidence at the start, so that the background does not swamp the first steps
SMALLEST = 64  # pixels, the shortest side in multi-scale training
GOLDEN = (math.sqrt(5) - 1) / 2  # the fractional part of the golden ratio


class Yolo2Model(Section):
    """The network, its anchors, and how boxes are read from it."""

    backbone: str = DARKNET19
    """`tiny`, `darknet19`, a timm model that gives feature maps, such as `resnet18.a1_in1k`, or a ViT in transformers'
    format, such as `facebook/dinov2-small` or a folder.
    """
    pretrained: bool = False
    """Start the backbone from its published weights, which are downloaded when a run begins."""
    width: Annotated[float, Field(gt=0, le=4)] = 1.0
    """Multiplies the channels of `tiny`, of `darknet19` and of the layers after any backbone. 0.25 suits a CPU."""
    stride: Literal[16, 32] = 32
    """Input pixels to a cell. 16 leaves out one pooling layer, for small objects or a small `data/size`."""
    anchors: tuple[PositiveFloat, ...] = ()
    """Widths and heights in input pixels, as in `42x55 102x128`. By default they are clustered from `train`."""
    anchor_count: Annotated[int, Field(ge=1, le=64)] = 5
    """How many anchors are clustered when none are given."""
    ignore_threshold: Fraction = 0.6
    """A predicted box whose IoU with some object is above this is not penalised as background."""
    rescore: bool = True
    """Train the confidence towards the predicted box's IoU with its object, rather than towards 1."""
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.005
    """Only boxes that score above this are reported. Keep it low for mAP."""
    nms_threshold: Fraction = 0.45
    """A box is suppressed when its IoU with a better one of its class is above this."""
    max_detections: Annotated[int, Field(ge=1, le=10_000)] = 100
    """The most boxes reported for an image."""

    @field_validator("anchors", mode="before")
    @classmethod
    def _pairs(cls, anchors: Any) -> list[str]:
        sides = re.findall(r"[^\s,xX\u00d7()\[\]']+", str(anchors))
        if len(sides) % 2:
            raise ValueError("write a width and a height for each anchor, such as 42x55 102x128")
        return sides

    @model_validator(mode="after")
    def _weights_exist(self) -> Self:
        if self.pretrained and self.backbone in (TINY, DARKNET19):
            raise ValueError(f"{self.backbone} has no pretrained weights; name a timm model as model/backbone")
        return self


class Multiscale(Section):
    """Training at changing input sizes. Evaluation is at `data/size`."""

    scale: Zooms = (1.0, 1.0)
    """The least and the greatest size, relative to `data/size`. Sides are rounded to whole cells. `1 1` is off."""
    every: PositiveInt = 10
    """Batches (optimizer steps) between changes of size."""

    def sizes(self, size: Size, stride: int) -> list[Size]:
        """List the training sizes around the base `size`, smallest first. The longer side grows by `stride` pixels."""
        longer = max(size)
        least, most = (round(factor * longer / stride) for factor in self.scale)
        shapes = (
            [max(round(cells * side / longer) * stride, SMALLEST) for side in size] for cells in range(least, most + 1)
        )
        return sorted({(width, height) for width, height in shapes})

    def size_at(self, step: int, size: Size, stride: int) -> Size:
        """Return the input size of optimizer step `step`, which is one of `sizes(size, stride)`.

        Multiples of the golden ratio visit all sizes evenly, and need no state that ranks or resumed runs must share.
        """
        sizes = self.sizes(size, stride)
        return sizes[int((step // self.every + 1) * GOLDEN % 1 * len(sizes))]


class Head(nn.Conv2d):
    """A 1x1 convolution that predicts each anchor position's confidence, offset, log size and class logits.

    Args:
        width: The input's channels.
        classes: The number of classes.
        anchors: Widths and heights in input pixels, (anchors, 2).
        clustered: Whether the anchors came from the data, and so are saved with the weights. Anchors from the config
            are not, so that no checkpoint overrides them.
    """

    anchors: Tensor  # (anchors, 2), in input pixels

    def __init__(self, width: int, classes: int, anchors: Tensor, clustered: bool) -> None:
        super().__init__(width, len(anchors) * (5 + classes), 1)
        nn.init.normal_(self.weight, std=0.01)
        logit = math.log(PRIOR_SCORE / (1 - PRIOR_SCORE))
        self.bias = nn.Parameter(torch.tensor([logit] + [0.0] * (4 + classes)).repeat(len(anchors)))
        # Saved, so that a finetune which keeps the head keeps the anchors that its sizes are relative to.
        self.register_buffer("anchors", anchors, persistent=clustered)


class Yolo2(Detector, BackboneTask):
    """A one-stage detector with anchor boxes and non-maximum suppression.

    Args:
        data: The `data` section.
        model: The `model` section.
        augment: The `augment` section.
        multiscale: The `multiscale` section.
        info: What `describe` returned: the class names and the anchors.
    """

    loss_weights: ClassVar[Mapping[str, float]] = {
        "foreground": 1.0,
        "background": 0.5,
        "center": 5.0,
        "size": 5.0,
        "cls": 1.0,
    }
    channels_last = True

    def __init__(
        self, data: DetectionData, model: Yolo2Model, augment: Augment, multiscale: Multiscale, info: dict[str, Any]
    ) -> None:
        import torchvision  # noqa: F401 (for NMS; it cannot be imported for the first time while `detect` is traced)

        super().__init__(data, augment, info)
        _check_size(data.size, model.stride)
        self.settings, self.multiscale = model, multiscale
        self.backbone = _backbone(model, data.size, multiscale, info)
        channels = self.backbone.channels
        self.neck = (Passthrough if len(channels) > 1 else SingleMapNeck)(channels, model.width)
        anchors = torch.tensor(model.anchors or info["anchors"], dtype=torch.float32).view(-1, 2)
        self.head = Head(scaled_channels(1024, model.width), len(self.classes), anchors, clustered=not model.anchors)

    @classmethod
    def describe(cls, data: DetectionData, model: Yolo2Model) -> dict[str, Any]:  # type: ignore[override]
        """Find the class names of `data`, and cluster anchors from its training boxes unless `model` gives them."""
        _check_size(data.size, model.stride)
        info = super().describe(data) | describe_backbone(model)
        if model.anchors:
            return info | {"anchors": np.reshape(model.anchors, (-1, 2)).tolist()}
        anchors = fit_anchors(_training_sides(data, info["classes"]), model.anchor_count)
        return info | {"anchors": anchors.round(2).clip(min=0.01).tolist()}

    def configure_uses(self) -> Uses:
        """Say where each key has an effect. Anchors are clustered only once, when a run starts."""
        varies = len(self.multiscale.sizes(self.data.size, self.settings.stride)) > 1
        own: Uses = {
            "model/anchor_count": () if self.settings.anchors else ("start",),
            "model/ignore_threshold": ("loss",),
            "model/rescore": ("loss",),
            "multiscale/scale": ("train",),
            "multiscale/every": ("train",) if varies else (),
        }
        return super().configure_uses() | own

    def greatest_size(self) -> Size:
        """Return the larger of `data/size` and the largest size of multi-scale training."""
        return max(self.data.size, self.multiscale.sizes(self.data.size, self.settings.stride)[-1])

    def dataset(self, split: str) -> DetectionSet | None:
        """Return the data set of `split`. Training samples have the largest size, so `collate` only shrinks them."""
        dataset = super().dataset(split)
        if dataset is None or dataset.augment is None:
            return dataset
        greatest = self.multiscale.sizes(self.data.size, self.settings.stride)[-1]
        return dataclasses.replace(dataset, data=self.data.model_copy(update={"size": greatest}))

    def collate(self, samples: list[Sample], step: int | None) -> Batch:
        """Resize `samples` to the multi-scale size of `step`, or to `data/size` outside training, and stack them."""
        size = self.data.size if step is None else self.multiscale.size_at(step, self.data.size, self.settings.stride)
        return super().collate([(stretch(boxed, size), metadata) for boxed, metadata in samples], step)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the five loss terms of `batch`, each summed over an image and averaged over the batch."""
        maps, model = self.maps(batch["images"]), self.settings
        return losses(maps, batch["boxes"], batch["labels"], self.head.anchors, model.ignore_threshold, model.rescore)

    @torch.no_grad()
    def detect(self, images: Tensor) -> list[Detections]:
        """Find the objects in `images`, uint8 (batch, 3, height, width), with non-maximum suppression."""
        model = self.settings
        return decode(self.maps(images), model.max_detections, model.threshold, model.nms_threshold)

    @torch.no_grad()
    def confidence_maps(self, images: Tensor) -> dict[str, Tensor]:
        """Return each anchor's confidence over `images`, (batch, rows, columns), named by the anchor's size."""
        confidence = self.maps(images).confidence.sigmoid()
        anchors = enumerate(self.head.anchors.tolist())
        return {f"anchor {i + 1} {width:.0f}x{height:.0f}": confidence[..., i] for i, (width, height) in anchors}

    def maps(self, images: Tensor) -> Maps:
        """Predict the output maps of `images`, uint8 (batch, 3, height, width)."""
        stride = self.settings.stride
        features = self.neck(self.backbone(images), (images.shape[2] // stride, images.shape[3] // stride))
        with torch.autocast(images.device.type, enabled=False):  # half precision would cost boxes their last pixels
            return read_maps(self.head(features.to(self.head.weight.dtype)), self.head.anchors, stride)


def _check_size(size: Size, stride: int) -> None:
    if any(side % stride for side in size):
        width, height = (math.floor(side / stride + 0.5) * stride for side in size)
        raise InputError(
            f"yolo2 needs sides that are multiples of {stride}, and data/size is {size[0]}x{size[1]}. "
            f"Try -m data/size={width}x{height}."
        )


def _backbone(model: Yolo2Model, size: Size, multiscale: Multiscale, info: dict[str, Any]) -> Backbone:
    if model.backbone in (TINY, DARKNET19):
        return (Tiny if model.backbone == TINY else Darknet19)(model.width, model.stride)
    backbone = published_backbone(model.backbone, size, model.stride // 2, info, built_in=(TINY, DARKNET19))
    is_fixed = isinstance(backbone, TimmBackbone) and backbone.net.pretrained_cfg.get("fixed_input_size")
    if is_fixed and multiscale.sizes(size, model.stride) != [size]:
        raise InputError(
            f"model/backbone {model.backbone} takes only one input size. "
            "Set multiscale/scale to `1 1`, or choose a convolutional backbone."
        )
    return backbone


def _training_sides(data: DetectionData, classes: list[str]) -> NDArray[np.float64]:
    """Return the widths and heights of the training objects, (objects, 2) in input pixels, without crowds."""
    labels = Splits(data, classes).labels("train")
    if labels is None or labels.crowd.all():
        raise InputError(
            f"The train split of {data.root} has no objects to cluster anchors from. "
            "Check data/classes, or give model/anchors."
        )
    shown = labels.sizes if data.tile is None else np.minimum(labels.sizes, data.tile)
    inner = np.array([placement(size, data.size, data.fit)[1] for size in shown.tolist()])
    zooms = np.repeat(inner / shown, np.diff(labels.starts), axis=0)
    sides: NDArray[np.float64] = (labels.corners[:, 2:] - labels.corners[:, :2]) * zooms
    return sides[~labels.crowd]
