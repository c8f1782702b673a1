"""CenterNet: objects as the peaks of a heatmap (Zhou, Wang and Krähenbühl, "Objects as Points", 2019)."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, WrapValidator, field_validator
from torch import Tensor, nn

from runner import added
from runner.config.keys import NamesParts
from runner.data.augment import Augment
from runner.data.detection.dataset import Batch
from runner.data.instances import Instances
from runner.data.section import DetectionData
from runner.tasks.centernet import quality
from runner.tasks.centernet.maps import Maps, centre_loss, decode, losses, read_maps
from runner.tasks.centernet.with_heads import WithHeads, describe_heads, head_classes, merged
from runner.tasks.detector import Detections
from runner.vision.backbone_task import BackboneTask, backbone_and_neck, describe_backbone
from runner.vision.backbones import SMALL
from runner.vision.encoders import BackboneModel
from runner.vision.necks import NeckKind, merged_map
from runner.vision.uses import Uses

PRIOR_SCORE = 0.02  # every cell's score at the start, so that the background does not swamp the first steps
PRIOR_SIDE = 32  # pixels, every box's width and height at the start
MIRRORED_AXES = {"off": (), "horizontal": ((0,),), "both": ((0,), (1,), (0, 1))}  # 0 is x, and 1 is y

# A task that is built by hand may be given the classes themselves.
HeadNames = Annotated[
    tuple[str, ...],
    NamesParts,
    WrapValidator(lambda value, check: tuple(value) if any(isinstance(one, type) for one in value) else check(value)),
]


class CenterNetModel(BackboneModel):
    """The network, and how boxes are read from it."""

    backbone: str = SMALL
    """`small` (built in, quick on a CPU), a timm model that gives feature maps, such as `resnet18.a1_in1k`, or a ViT in
    transformers' format, such as `facebook/dinov2-small` or a folder.
    """
    depth: Annotated[int, Field(ge=1, le=16)] = 2
    """Residual blocks in each stage of the `small` backbone; the first stage has one fewer."""
    neck: NeckKind = added("auto")
    """What merges the backbone's maps: a feature `pyramid`, or `fusion`, which is made for a ViT. `auto` is `fusion`
    for a model in transformers' format, and otherwise `pyramid`.
    """
    neck_width: Annotated[int, Field(ge=4, le=1024)] = 64
    """Channels of the neck."""
    stride: int = 4
    """Input pixels to a heatmap cell: 4, 8 or 16. Larger is quicker, and merges objects that lie close together."""
    score: Literal["centre", "quality"] = added("centre")
    """What a heatmap learns. With `centre` its peaks are the objects. With `quality` each cell near an object scores
    the IoU of its own box, and boxes are merged by non-maximum suppression, which ranks tight boxes first.
    """
    nms_threshold: Annotated[float, Field(ge=0, le=1)] = added(0.6)
    """Under `score = quality`, a box is dropped when its IoU with a better one of its class is above this."""
    max_detections: Annotated[int, Field(ge=1, le=10_000)] = 100
    """The most boxes reported for an image."""
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Only boxes that score above this are reported. Keep it low for mAP."""
    mirror: Literal["off", "horizontal", "both"] = added("off")
    """Detect on the mean of an image's maps and its mirror images'. `horizontal` takes 2 passes, and `both` 4."""
    heads: HeadNames = added(())
    """Further things to learn of each object: `box3d`, `interactions`, or a head of your own as `file.py:Class`."""
    camera: Path | None = added(None)
    """For `box3d`, a calibration file of KITTI's for the images to predict on that have none of their own."""

    @property
    def head_classes(self) -> dict[str, Any]:
        """The classes of `heads` by name, unless a subclass has a key of that name with a meaning of its own."""
        return head_classes(self.heads) if NamesParts in type(self).model_fields["heads"].metadata else {}

    @field_validator("stride")
    @classmethod
    def _offered_stride(cls, stride: int) -> int:
        if stride not in (4, 8, 16):
            raise ValueError("choose 4, 8 or 16")
        return stride


class Head(nn.Conv2d):
    """A 1x1 convolution that predicts each cell's class logits, centre offset, and log width and height.

    It takes `width` channels and gives `classes` + 4. `stride`, in input pixels per cell, converts the starting box
    size to cells.
    """

    def __init__(self, width: int, classes: int, stride: int) -> None:
        super().__init__(width, classes + 4, 1)
        nn.init.normal_(self.weight, std=0.01)
        logit, log_side = math.log(PRIOR_SCORE / (1 - PRIOR_SCORE)), math.log(PRIOR_SIDE / stride)
        self.bias = nn.Parameter(torch.tensor([logit] * classes + [0, 0, log_side, log_side]))


class CenterNet(WithHeads, BackboneTask):
    """A detector that finds objects in heatmaps, with no anchors.

    Args:
        data: The `data` section.
        model: The `model` section.
        augment: The `augment` section.
        info: What `describe` returned: the class names, the shape of a backbone in transformers' format, and what
            any further heads need.
    """

    loss_weights: ClassVar[Mapping[str, float]] = {"heatmap": 1.0, "size": 5.0, "offset": 0.5}
    channels_last = True

    def __init__(self, data: DetectionData, model: CenterNetModel, augment: Augment, info: dict[str, Any]) -> None:
        super().__init__(data, augment, info)
        self.settings = model
        self.backbone, self.neck = backbone_and_neck(model, model.depth, data.size, model.stride, info)
        self.head = Head(self.neck.width, len(self.classes), model.stride)
        self._add_heads(model.head_classes, self.neck.width, model.stride, info)
        self._camera_file = model.camera if "box3d" in self._head_names else None

    @classmethod
    def describe(cls, data: DetectionData, model: CenterNetModel | None = None) -> dict[str, Any]:
        """Find the class names of `data`, and describe the backbone and the heads of `model`."""
        info = super().describe(data) | describe_backbone(model)
        return info | describe_heads(getattr(model, "head_classes", {}), data, info["classes"])

    @classmethod
    def configure_defaults(cls, sections: Mapping[str, Any]) -> dict[str, float | str]:
        """Return the loss weights and the metric of the heads that `model` names among the `sections`."""
        heads = getattr(sections.get("model"), "head_classes", {}).values()
        weights = merged(cls.loss_weights, [head.loss_weights for head in heads], "loss term")
        metric = next((head.metric for head in heads if head.metric), None) if cls.metric == "map" else None
        return {f"loss/{term}": weight for term, weight in weights.items()} | (
            {"eval/metric": metric} if metric else {}
        )

    def configure_uses(self) -> Uses:
        """Say where each key has an effect. A timm backbone has a width and a depth of its own."""
        unused: Uses = {} if self.settings.backbone == SMALL else {"model/width": (), "model/depth": ()}
        if self.settings.score != "quality":
            unused["model/nms_threshold"] = ()
        if type(self.settings).model_fields["camera"].annotation == Path | None:  # a subclass may have its own
            unused["model/camera"] = ("predict",) if "box3d" in self._head_names else ()
        return super().configure_uses() | unused

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the loss terms `heatmap`, `size` and `offset` of `batch`, and those of any further heads."""
        features = self._features(batch["images"])
        maps = read_maps(*self._read(features))
        heatmap_loss = quality.quality_focal_loss if self.settings.score == "quality" else centre_loss
        terms = losses(maps, batch["boxes"], batch["labels"], self.settings.stride, heatmap_loss)
        return self._head_losses(terms, features, batch) if self._head_names else terms

    @torch.no_grad()
    def detect(self, images: Tensor) -> Sequence[Detections | Instances]:
        """Find the objects in `images`, uint8 (batch, 3, height, width), from their heatmaps."""
        if not self._head_names:
            return self._decode(self.maps(images))
        features = self._features(images)
        return self._with_fields(self._decode(self._averaged(images, features)), features)

    @torch.no_grad()
    def confidence_maps(self, images: Tensor) -> dict[str, Tensor]:
        """Return each class's heatmap of `images`, (batch, rows, columns), by class name."""
        return dict(zip(self.classes, self.maps(images).logits.sigmoid().unbind(1), strict=True))

    def maps(self, images: Tensor) -> Maps:
        """Predict the output maps of `images`, averaged over the flips that `model/mirror` asks for."""
        return self._averaged(images, self._features(images))

    def _decode(self, maps: Maps) -> list[Detections]:
        model = self.settings
        if model.score == "quality":
            return quality.decode(maps, model.stride, model.max_detections, model.threshold, model.nms_threshold)
        return decode(maps, model.stride, model.max_detections, model.threshold)

    def _averaged(self, images: Tensor, features: Tensor) -> Maps:
        """The mean of the maps from the `features` of `images`, and of those of their mirror images."""
        views = [self._read(features), *(self._mirrored(images, axes) for axes in MIRRORED_AXES[self.settings.mirror])]
        return read_maps(*(torch.stack(parts).mean(0) for parts in zip(*views, strict=True)))

    def _mirrored(self, images: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Run the network on `images` flipped along `axes`, and flip its outputs back."""
        dimensions = [3 - axis for axis in axes]
        outputs = self._read(self._features(images.flip(dimensions)))
        logits, offsets, log_sides = (part.flip(dimensions) for part in outputs)
        x_and_y = list(offsets.unbind(1))
        for axis in axes:
            overhang = logits.shape[3 - axis] - images.shape[3 - axis] / self.settings.stride  # cells past the edge
            x_and_y[axis] = -x_and_y[axis] - overhang
        return logits, torch.stack(x_and_y, 1), log_sides

    def _features(self, images: Tensor) -> Tensor:
        return merged_map(self.backbone, self.neck, images, self.settings.stride)

    def _read(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return the head's logits, offsets and log sides, each (batch, channels, rows, columns)."""
        # In half precision neighbouring cells would tie, and both would count as peaks.
        with torch.autocast(features.device.type, enabled=False):
            outputs = self.head(features.to(self.head.weight.dtype))
        return tuple(outputs.split([len(self.classes), 2, 2], dim=1))
