"""Keypoints of an object whose box is known: a heatmap for each, over the object's crop."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import torch
from PIL.Image import Image
from pydantic import Field
from torch import Tensor, nn

from runner import Graph, added, draws_later
from runner.data import pose_splits, poses
from runner.data.decoding import Decoder, ImageCache
from runner.data.pose_splits import PoseFiles
from runner.data.poses import Batch, Objects, PoseData, PoseSet, Sample
from runner.data.views import ViewAugment, open_image
from runner.vision import keypoint_maps
from runner.vision.backbone_task import BackboneTask, backbone_and_neck, describe_backbone
from runner.vision.draw.grid import image_grid
from runner.vision.draw.keypoints import heatmap_panels, keypoint_panel, with_keypoints
from runner.vision.encoders import SMALL_DEPTH, BackboneModel, backbone_and_head
from runner.vision.graphs import keypoint_graph
from runner.vision.metrics.keypoints import errors_by_keypoint, keypoint_scores, worst_first
from runner.vision.necks import NeckKind, merged_map
from runner.vision.uses import Uses, chosen_classes, common_uses, unused_width

STRIDE = 4  # crop pixels to a heatmap cell
PICTURED = 4  # objects shown in the grid of heatmaps
WORST, COLUMNS = 8, 4  # objects shown in the grid of worst errors, and in each row of it


class KeypointsModel(BackboneModel):
    """The network, its heatmaps, and when a point counts as right."""

    neck: NeckKind = added("auto")
    """What merges the backbone's maps: a feature `pyramid`, or `fusion`, which is made for a ViT. `auto` is `fusion`
    for a model in transformers' format, and otherwise `pyramid`.
    """
    neck_width: Annotated[int, Field(ge=4, le=1024)] = 64
    """Channels of the neck."""
    sigma: Annotated[float, Field(ge=0.5, le=16)] = 1.0
    """The standard deviation of a target heatmap, in cells of 4 crop pixels."""
    tolerance: Annotated[float, Field(gt=0, le=1)] = 0.1
    """For PCK, a point is right within this fraction of its box's longer side."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The copies that `runner predict` writes show the points that score this or more."""
    mirror: bool = False
    """Predict from the mean of the heatmaps of a crop and of its mirror image, which takes 2 passes."""


class Keypoints(BackboneTask):
    """A top-down keypoint model, which finds an object's named points in a crop around its box.

    Args:
        data: The `data` section.
        model: The `model` section.
        augment: The `augment` section.
        info: What `describe` returned: the classes, the keypoints' names, their flip order and the skeleton.
    """

    metric = "pck"
    lower_is_better = ("pixel_error",)
    loss_weights: ClassVar[Mapping[str, float]] = {"heatmap": 1.0}
    channels_last = True
    cell: Tensor  # a cell's width and height in crop pixels: a little under STRIDE if that does not divide the crop

    def __init__(self, data: PoseData, model: KeypointsModel, augment: ViewAugment, info: dict[str, Any]) -> None:
        super().__init__()
        self.data, self.settings, self.augment = data, model, augment
        self.classes: list[str] = list(info["classes"])
        self._reported = chosen_classes(data.classes, self.classes)
        self.keypoints: list[str] = list(info["keypoints"])
        self.mirrored: list[int] = list(info["mirrored"])
        self.skeleton: list[list[int]] = list(info["skeleton"])
        self.files = PoseFiles(data)
        self.image_cache = ImageCache()
        self._objects: dict[str, Objects | None] = {}
        self.backbone, self.neck = backbone_and_neck(model, SMALL_DEPTH, data.size, STRIDE, info)
        self.head = nn.Conv2d(self.neck.width, len(self.keypoints), 1, bias=False)  # a softmax would cancel a bias
        self.register_buffer("cell", torch.tensor([side / -(-side // STRIDE) for side in data.size]), persistent=False)

    @classmethod
    def describe(cls, data: PoseData, model: KeypointsModel | None = None) -> dict[str, Any]:
        """Find the classes, keypoint names, flip order and skeleton of `data`, and describe the `model`'s backbone."""
        return pose_splits.describe(data) | describe_backbone(model)

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        """Return the groups `backbone` and `head`, which includes the neck."""
        return backbone_and_head(self)

    def configure_uses(self) -> Uses:
        """Say where each key has an effect. The flip order is found only once, when a run starts."""
        own: Uses = {
            "data/flip_pairs": ("start",),
            "model/sigma": ("loss", "eval", "predict"),
            "model/tolerance": ("eval",),
            "model/threshold": ("annotate",),
            "model/mirror": ("eval", "predict"),
        }
        return common_uses(ViewAugment, "splits", "classes") | unused_width(self.settings) | own

    def configure_scoring(self) -> dict[str, float]:
        """Return `model/tolerance`, which defines PCK, unless it has its default."""
        tolerance = self.settings.tolerance
        return {} if tolerance == KeypointsModel.model_fields["tolerance"].default else {"model/tolerance": tolerance}

    def dataset(self, split: str) -> PoseSet | None:
        """Return the data set of `split`, or None if the data has no such split. Only `train` is augmented."""
        return self._pose_set(split, self.augment if split == "train" else None)

    def evaluation_dataset(self, split: str) -> PoseSet | None:
        """Return `split` without augmentation, or None if the data has no such split."""
        return self._pose_set(split, None)

    def sample_names(self, split: str) -> Sequence[str]:
        """Name each object of `split` as `image#x,y,width,height`.

        Its box identifies it, since a running number would skip the objects that were left out.
        """
        if (objects := self._split(split)) is None:
            return []
        rows = zip(objects.images.tolist(), objects.boxes.tolist(), strict=True)
        return [f"{image}#{x:g},{y:g},{right - x:g},{bottom - y:g}" for image, (x, y, right, bottom) in rows]

    def fingerprint(self, split: str) -> str | None:
        """Hash the files, boxes and keypoints of `split`, or return None if there is no such split."""
        objects = self._split(split)
        return None if objects is None else objects.digest(self.keypoints)

    def collate(self, samples: list[Sample], step: int | None) -> Batch:
        """Stack `samples` into a batch, which is the same at any `step`."""
        return poses.collate(samples)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the term `heatmap` of `batch`: the KL divergence from a Gaussian at each labelled keypoint."""
        logits = self._logits(batch["images"])
        points = batch["points"] / self.cell
        return {"heatmap": keypoint_maps.loss(logits, points, batch["labelled"], self.settings.sigma)}

    def embed(self, batch: Batch) -> Tensor:
        """Return the backbone's coarsest feature map of `batch`, averaged to (batch, channels)."""
        coarsest: Tensor = self.backbone(batch["images"])[-1]
        return coarsest.float().mean((2, 3))

    @torch.no_grad()
    def heatmaps(self, images: Tensor) -> Tensor:
        """Return heatmaps, (batch, keypoints, rows, columns), of the uint8 crops `images`. Each sums to 1."""
        maps = keypoint_maps.probabilities(self._logits(images))
        if not self.settings.mirror:
            return maps
        return (maps + keypoint_maps.probabilities(self._logits(images.flip(3))).flip(3)[:, self.mirrored]) / 2

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        """Return a record for each object of `batch`, with its `points` in the image's pixels and their `scores`.

        A labelled object also has x, y and visibility of each keypoint under `truth`.
        """
        maps = self.heatmaps(batch["images"])
        cells, scores = keypoint_maps.decode(maps, self.settings.sigma)
        found = zip(batch["originals"], (cells * self.cell).cpu().numpy(), scores.tolist(), strict=True)
        return [
            {
                "image": metadata.image,
                "box": list(metadata.box),
                "keypoints": self.keypoints,
                "points": metadata.view.to_image(points).tolist(),
                "scores": confidences,
            }
            | ({} if metadata.points is None else {"truth": metadata.points.tolist()})
            for metadata, points, confidences in found
        ]

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Compute PCK, overall and for each keypoint, and the mean pixel error from a split's `records`."""
        return keypoint_scores(records, self.keypoints, self.settings.tolerance)

    def draw(self, batch: Batch) -> dict[str, Image]:
        """Draw a row for each of the first objects of `batch`: its keypoints, and then their heatmaps."""
        maps, panels = self.heatmaps(batch["images"][:PICTURED]).cpu().numpy(), []
        for i, record in enumerate(self.predict(batch)[:PICTURED]):
            crop, view = batch["images"][i], batch["originals"][i].view
            panels.append(keypoint_panel(crop, view, record, self.settings.tolerance))
            panels += heatmap_panels(crop, view, record, maps[i], self.keypoints)
        return {"heatmaps": image_grid(panels, len(panels) // len(maps))}

    @draws_later
    def draw_scores(self, records: list[dict[str, Any]]) -> dict[str, functools.partial[Image]]:
        """Draw the PCK curves of `records`, and the objects with the largest errors."""
        from runner.vision.draw import charts  # matplotlib is slow to import

        tolerance, panels = self.settings.tolerance, []
        for record in worst_first(records)[:WORST]:
            view = poses.plain_view(tuple(record["box"]), self.data)
            crop = view.render(open_image(self.files.top / record["image"]))
            panels.append(keypoint_panel(crop, view, record, tolerance))
        return {
            "pck": functools.partial(charts.pck_curves, errors_by_keypoint(records, self.keypoints), tolerance),
            "worst": functools.partial(image_grid, panels, min(COLUMNS, len(panels))),
        }

    def read_image(self, image: Image, name: str) -> Sample:
        """Make an unlabelled sample, called `name`, that takes the whole `image` as one object's box."""
        return self.read_box(image, name, (0, 0, *image.size))

    def read_box(self, image: Image, name: str, box: Sequence[float]) -> Sample:
        """Make an unlabelled sample of one object in `image`, such as one that a detector found.

        `box` is left, top, right and bottom in the image's pixels. The record will carry `name`.
        """
        left, top, right, bottom = box
        return poses.unlabelled(image, name, (left, top, right, bottom), self.data, len(self.keypoints))

    def annotate(self, image: Image, record: dict[str, Any], scores: Mapping[str, float]) -> Image:
        """Return a copy of `image` with the confident keypoints of `record` and their skeleton. `scores` is unused."""
        return with_keypoints(image, record, self.keypoints, self.skeleton, self.settings.threshold)

    def graph(self) -> Graph:
        """Describe the ONNX export: uint8 crops of `data/size` in, and their points and scores out."""
        return keypoint_graph(self)

    def _logits(self, images: Tensor) -> Tensor:
        features = merged_map(self.backbone, self.neck, images, STRIDE)
        # Half precision is too coarse to place a point within a cell.
        with torch.autocast(images.device.type, enabled=False):
            logits: Tensor = self.head(features.to(self.head.weight.dtype))
        return logits.contiguous()

    def _split(self, split: str) -> Objects | None:
        if split not in self._objects:
            self._objects[split] = self.files.packed(split, self._reported, self.keypoints)
        return self._objects[split]

    def _pose_set(self, split: str, augment: ViewAugment | None) -> PoseSet | None:
        if (objects := self._split(split)) is None:
            return None
        required = poses.required_resolution(objects, self.data, self.augment)
        decoder = Decoder.of(required, split, self.image_cache, self.cache_bytes)
        return PoseSet(objects, self.data, self.mirrored, augment, decoder)
