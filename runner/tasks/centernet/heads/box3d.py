"""3D boxes from one image (Li and Zhao, "Monocular 3D Detection with Geometric Constraints Embedding", KM3D, 2021).

The network predicts each object's size, its orientation and the nine keypoints of its box in the image. Its position
follows from those and the camera by least squares, so the network itself needs no camera.
"""

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from runner import InputError
from runner.data import cuboids, tables
from runner.data.formats.kitti import BOX_3D, Objects
from runner.data.instances import Field, Fields, Instances, values_of
from runner.data.labels import Labels
from runner.data.tables import Annotations
from runner.errors import abridge
from runner.tasks.centernet.heads.base import Head, Peaks
from runner.vision.backbones import convolution
from runner.vision.draw.grid import class_colour, with_caption
from runner.vision.draw.structure import view_from_above, with_cuboids
from runner.vision.head_records import add_poses
from runner.vision.metrics.kitti import kitti_scores

log = logging.getLogger(__name__)

PRIOR_HEIGHT = 32  # pixels, every object's height at the start
KEYPOINT_DROPOUT = 0.3  # the share of the corners that a training step leaves out of the least squares
HEIGHT, CENTRE, CORNERS, SIZE, ANGLE, CONFIDENCE = 0, slice(1, 3), slice(3, 19), slice(19, 22), slice(22, 24), 24
"""The channels: the log of the height in pixels; the centre from the peak and the corners from the centre, in such
heights; the log of the dimensions over their class's mean; alpha's sine and cosine; and the confidence's logit.
"""


class Cuboids(Field):
    """3D boxes, (objects, 7): dimensions, location and rotation. A mirrored image shows a mirrored world."""

    def transform(self, affine: Tensor, size: tuple[int, int]) -> Self:
        """Mirror the boxes in x if `affine` mirrors the image. Its `size` does not matter."""
        mirrored = self.values * self.values.new_tensor([1, 1, 1, -1, 1, 1, -1])
        mirrored[:, 6] = cuboids.wrapped(mirrored[:, 6] + torch.pi)
        return type(self)(torch.where(_mirrors(affine), mirrored, self.values))


class Cameras(Field):
    """The matrix that projects each object, (objects, 3, 4). In a mosaic the objects have different ones."""

    def transform(self, affine: Tensor, size: tuple[int, int]) -> Self:
        """Return the cameras that see the moved `Cuboids` where `affine` puts them, in an image of any `size`."""
        moved = torch.cat([affine @ self.values, self.values[:, 2:]], 1)
        return type(self)(torch.where(_mirrors(affine), moved * moved.new_tensor([-1, 1, 1, 1]), moved))


class Keypoints(Field):
    """Points in the image, (objects, 9, 2)."""

    def transform(self, affine: Tensor, size: tuple[int, int]) -> Self:
        """Move the points by `affine`. They may lie outside an image of `size`."""
        return type(self)((self.values[..., None, :] * affine[:, :2]).sum(-1) + affine[:, 2])


class Estimate(NamedTuple):
    """What the channels say of each object."""

    keypoints: Tensor  # (objects, 9, 2), in the input's pixels
    dimensions: Tensor
    alpha: Tensor
    confidence: Tensor


class Box3d(Head):
    """The head `box3d`. `given` are the arguments of `Head`."""

    loss_weights: ClassVar[Mapping[str, float | str]] = {
        "keypoints": 2.0,
        "dimensions": 2.0,
        "orientation": 1.0,
        # Until the keypoints have spread out, the position that they give is noise.
        "position": "0 -> 0.5 from 10% to 40%",
        "confidence": "0 -> 1 from 10% to 40%",
    }
    metric = "ap3d"
    _tables = tables.KITTI_TYPES, tables.KITTI_ROWS, tables.CAMERA
    mean_dimensions: Tensor

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        output = nn.Conv2d(2 * self.width, CONFIDENCE + 1, 1)
        nn.init.normal_(output.weight, std=0.01)
        self.net = nn.Sequential(convolution(self.width, 2 * self.width), output)
        self.register_buffer("mean_dimensions", torch.tensor(self.info["dimensions"]), persistent=False)

    @classmethod
    def describe(cls, labels: Labels) -> dict[str, Any]:
        """Find the mean dimensions of each class in `labels`."""
        cls._check(labels, "train")
        sizes = np.concatenate([_boxes(labels.annotations(index))[:, :3] for index in range(len(labels))])
        of_class = (sizes[(labels.class_ids == i) & (sizes > 0).all(1)] for i in range(len(labels.classes)))
        return {"dimensions": [own.mean(0).tolist() if len(own) else [1.0] * 3 for own in of_class]}

    def loss(self, features: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        """Compute the five terms of `features` against `targets`, each a mean over the objects."""
        peaks = Peaks.of(targets, self.stride)
        found, wanted = peaks.gather(self.net(features)), self.encode(peaks)
        true, camera, is_known = (values_of(peaks.objects.fields[key]) for key in ("box3d", "camera", "has_box3d"))
        errors, estimate = (found - wanted).abs(), self._estimate(found, peaks)
        weights = (torch.rand(len(found), 9, device=found.device) > KEYPOINT_DROPOUT).float()
        weights[:, [0, 6, 8]] += 0.1  # so that the solution always exists
        position, _ = cuboids.solve_pose(*estimate[:3], camera, weights, torch)
        with torch.no_grad():
            pose = cuboids.solve_pose(*estimate[:3], camera, torch.ones_like(weights), torch)
            quality = _aligned_iou(true, estimate.dimensions, *pose)
        terms = {
            "keypoints": errors[:, HEIGHT] + errors[:, CENTRE].mean(1) + errors[:, CORNERS].mean(1),
            "dimensions": errors[:, SIZE].mean(1),
            "orientation": errors[:, ANGLE].mean(1),
            "position": (position - true[:, 3:6]).abs().sum(1).log1p(),  # a wild guess must not swamp the batch
            "confidence": F.binary_cross_entropy_with_logits(found[:, CONFIDENCE], quality, reduction="none"),
        }
        return {name: peaks.mean(term * is_known) for name, term in terms.items()}

    def encode(self, peaks: Peaks) -> Tensor:
        """Return the channels that describe the true objects at `peaks`: (peaks, 25)."""
        boxes, camera = (values_of(peaks.objects.fields[key]) for key in ("box3d", "camera"))
        keypoints = cuboids.keypoints_of(boxes, camera, torch)
        centre, foot = keypoints[:, 8:], cuboids.project(boxes[:, None, 3:6], camera, torch)
        height = 2 * (foot - centre).norm(dim=2, keepdim=True).clamp(min=0.01)
        alpha = boxes[:, 6] - cuboids.directions(centre, camera, torch)[:, 0, 0].arctan()
        # A corner beside the camera lies thousands of pixels away, which asinh tames.
        offsets = (torch.cat([centre - peaks.points[:, None], keypoints[:, :8] - centre], 1) / height).asinh()
        sizes = (boxes[:, :3] / self.mean_dimensions[peaks.objects.labels]).log()
        last = torch.stack([alpha.sin(), alpha.cos(), torch.full_like(alpha, 20)], 1)
        return torch.cat([(height[:, 0] / PRIOR_HEIGHT).log(), offsets.flatten(1), sizes, last], 1)

    def decode(self, features: Tensor, peaks: Peaks) -> Fields:
        """Read `keypoints`, `dimensions`, `alpha` and `confidence` from `features` at `peaks`."""
        estimate = self._estimate(peaks.gather(self.net(features)), peaks)
        return estimate._asdict() | {"keypoints": Keypoints(estimate.keypoints)}

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Compute KITTI's scores of `records`, and the errors of depth, size and angle."""
        truths = (record["truth"]["kitti"] for record in records)
        labels = (Objects(truth["types"], np.array(truth["rows"]).reshape(-1, 14)) for truth in truths)
        return kitti_scores(list(zip(labels, map(result_rows, records), strict=True)), self._reported)

    def annotate(self, image: Image, objects: Mapping[str, Any], shown: Sequence[int], zoom: float) -> Image:
        """Return a copy of `image` with the cuboids of the `shown` among `objects`, times `zoom`."""
        points, labels = objects["fields"]["keypoints"], objects["labels"]
        drawn = [(points[i], class_colour(self.classes.index(labels[i]))) for i in shown if points[i] is not None]
        return with_cuboids(image, drawn, zoom)

    def _estimate(self, channels: Tensor, peaks: Peaks) -> Estimate:
        height = PRIOR_HEIGHT * channels[:, HEIGHT, None, None].clamp(-8, 8).exp()
        growth = channels[:, CENTRE.start : CORNERS.stop].clamp(-12, 12).exp()
        offsets = height * ((growth - 1 / growth) / 2).reshape(-1, 9, 2)  # ONNX's exporter has no sinh
        centre = peaks.points[:, None] + offsets[:, :1]
        return Estimate(
            torch.cat([centre + offsets[:, 1:], centre], 1),
            self.mean_dimensions[peaks.objects.labels] * channels[:, SIZE].clamp(-4, 4).exp(),
            torch.atan2(channels[:, ANGLE.start], channels[:, ANGLE.start + 1]),
            channels[:, CONFIDENCE].sigmoid(),
        )

    @classmethod
    def _check(cls, labels: Labels, split: str) -> None:
        if not labels.has_3d_boxes:
            raise InputError(
                f"The head box3d needs KITTI's label_2 with 3D boxes, and calib. The {split} split lacks one."
            )
        if lacking := labels.names[np.diff(labels.tables[tables.CAMERA].starts) == 0].tolist():
            raise InputError(f"The head box3d needs each image's camera, and calib has none for {abridge(lacking)}.")

    def _fields(self, image: Annotations) -> Fields:
        boxes = torch.tensor(_boxes(image), dtype=torch.float32)
        is_known = cuboids.is_known(boxes)
        boxes[~is_known] = torch.tensor([1.0, 1, 1, 0, 0, 10, 0])  # any box whose losses are finite
        camera = torch.tensor(image.tables[tables.CAMERA], dtype=torch.float32).repeat(len(boxes), 1, 1)
        return {"box3d": Cuboids(boxes), "camera": Cameras(camera), "has_box3d": is_known}

    def _finish(self, record: dict[str, Any], image: Annotations) -> None:
        camera = image.tables.get(tables.CAMERA)
        if camera is None:
            _warn_of_no_camera()
        add_poses(record["fields"], None if camera is None else camera[0])
        if "truth" in record:
            fields, boxes = record["truth"]["fields"], _boxes(image)
            del fields["box3d"], fields["camera"]
            points = cuboids.keypoints_of(boxes, camera)
            columns = {"keypoints": points, "dimensions": boxes[:, :3], "location": boxes[:, 3:6]}
            is_known = fields.pop("has_box3d")
            for name, column in (columns | {"rotation_y": boxes[:, 6]}).items():
                fields[name] = [row if known else None for row, known in zip(column.tolist(), is_known, strict=True)]
            types, rows = (image.tables[name].tolist() for name in (tables.KITTI_TYPES, tables.KITTI_ROWS))
            record["truth"]["kitti"] = {"types": types, "rows": rows}

    def _settings(self) -> dict[str, Any]:
        return {"has_3d_boxes": True}

    def _beside(self, record: Mapping[str, Any], shown: Sequence[int]) -> list[Image]:
        def boxes(fields: Mapping[str, Any], rows: Sequence[int]) -> list[list[float]]:
            known = (i for i in rows if fields["location"][i] is not None)
            return [[*fields["dimensions"][i], *fields["location"][i], fields["rotation_y"][i]] for i in known]

        truth = record["truth"]
        view = view_from_above(boxes(truth["fields"], range(len(truth["boxes"]))), boxes(record["fields"], shown))
        return [with_caption(view, "from above: truth in green, predicted in red")]

    def _result_files(self, records: list[dict[str, Any]]) -> dict[str, str]:
        names = [f"{PurePath(record['image']).stem}.txt" for record in records]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"Several images would have the result file {repeated[0]}. Score one part at a time.")
        return {name: result_rows(record).text() for name, record in zip(names, records, strict=True)}


def _boxes(image: Annotations) -> np.ndarray[Any, Any]:
    return np.asarray(image.tables[tables.KITTI_ROWS][image.numbers, BOX_3D])


def result_rows(record: Mapping[str, Any]) -> Objects:
    """The rows of KITTI's result file for `record`. A row's score is that of its 2D box, times its 3D confidence."""
    fields, count = record["fields"], len(record["boxes"])
    columns = [fields["alpha"], record["boxes"], fields["dimensions"], fields["location"], fields["rotation_y"]]
    scores = np.multiply(record["scores"], fields["confidence"])
    rows = np.column_stack([np.full((count, 2), -1), *columns, scores]) if count else np.zeros((0, 15))
    return Objects(record["labels"], rows)


def _aligned_iou(true: Tensor, dimensions: Tensor, location: Tensor, rotation: Tensor) -> Tensor:
    """Nearly the 3D IoU with the `true` boxes: that of boxes which face the same way, lowered by the angle between."""
    (x, y, z), cos, sin = (location - true[:, 3:6]).unbind(1), true[:, 6].cos(), true[:, 6].sin()
    apart = torch.stack([y + (true[:, 0] - dimensions[:, 0]) / 2, sin * x + cos * z, cos * x - sin * z], 1).abs()
    sides = ((true[:, :3] + dimensions) / 2 - apart).minimum(true[:, :3].minimum(dimensions)).clamp(min=0)
    shared = sides[:, 0] * sides[:, 1] * sides[:, 2]
    iou = shared / (true[:, :3].prod(1) + dimensions.prod(1) - shared)
    return (iou * (1 - 0.6 * (rotation - true[:, 6]).sin().abs())).nan_to_num().clamp(0, 1)


def _mirrors(affine: Tensor) -> Tensor:
    return affine[0, 0] * affine[1, 1] < affine[0, 1] * affine[1, 0]


@functools.cache
def _warn_of_no_camera() -> None:
    log.warning(
        "An image with no camera gets cuboids, but no location and no rotation_y. Put its calibration in a folder "
        "calib beside its own, or give one file for all with -m model/camera=FILE."
    )
