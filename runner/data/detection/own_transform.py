"""`augment/transform`: apply a user's function, or a pipeline of albumentations or torchvision, to a sample."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner import InputError
from runner.data.instances import Field, Instances, flaw, selected
from runner.data.transforms import Fit, ImageWithBoxes, crop, fit_into

Function = Callable[[Tensor, Instances], tuple[Tensor, Instances]]


class OwnTransform:
    """The user's transform, as a function of a sample that checks what comes back.

    Args:
        named: What `augment/transform` names. A class, or a function that needs no arguments, is called to make it.
        classes: The number of classes.
        fit: How an image whose size has changed is brought back to the input's.
        min_visible: The share of a box that must stay inside the image.
    """

    def __init__(self, named: Any, classes: int, fit: Fit, min_visible: float) -> None:
        self.classes, self.fit, self.min_visible = classes, fit, min_visible
        self.function = None if isinstance(named, str) else _as_function(named, min_visible)

    def __call__(self, sample: ImageWithBoxes) -> ImageWithBoxes:
        if self.function is None:
            raise InputError(
                "augment/transform is imported only for training. Use evaluation_dataset, or build the task by hand "
                "and give it the transform itself."
            )
        given = Instances(sample.boxes, sample.labels, None, sample.fields)
        result = self.function(sample.image, given)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Instances)):
            raise InputError("augment/transform must return the image and its runner.Instances.")
        image, objects = result
        if not isinstance(image, Tensor) or image.dtype != torch.uint8 or image.ndim != 3 or len(image) != 3:
            raise InputError(
                f"augment/transform gave an image of {getattr(image, 'dtype', type(image).__name__)} "
                f"{tuple(getattr(image, 'shape', ()))}, and a detector takes a uint8 tensor (3, height, width). "
                "Leave out any step that normalises: evaluation would not repeat it."
            )
        if problem := flaw(objects, self.classes) or _flaw_of_corners(objects.boxes):
            raise InputError(f"In what augment/transform returned, {problem}.")
        changed = ImageWithBoxes(image, objects.boxes.float(), objects.labels.long(), fields=objects.fields)
        return fit_into(crop(changed, (0, 0), changed.size, self.min_visible), sample.size, self.fit)


def _flaw_of_corners(boxes: Tensor) -> str | None:
    return None if (boxes[:, 2:] >= boxes[:, :2]).all() else "a box is not left, top, right and bottom in that order"


def _as_function(named: Any, min_visible: float) -> Function:
    if (inspect.isclass(named) or inspect.isfunction(named)) and _takes(named, 0):
        named = named()
    homes = [base.__module__ for base in type(named).__mro__]
    if any(home.startswith("albumentations.") for home in homes):
        return _Albumentations(named, min_visible)
    if any(home.startswith("torchvision.transforms.v2.") for home in homes):
        return _Torchvision(named)
    if inspect.isclass(named) or not _takes(getattr(named, "forward", named), 2):
        raise InputError(
            "augment/transform must name a function of (image, objects), a transform of albumentations or of "
            "torchvision's v2, or a class or a function that makes one of these without arguments."
        )
    function: Function = named
    return function


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


class _Albumentations:
    """A pipeline that is composed anew for our boxes, so that the user's needs no `bbox_params`."""

    def __init__(self, pipeline: Any, min_visible: float) -> None:
        import albumentations

        pipeline = copy.deepcopy(pipeline)  # composing changes the parts
        steps, chance = (
            (pipeline.transforms, pipeline.p) if type(pipeline) is albumentations.Compose else ([pipeline], 1)
        )
        params = None
        if "bboxes" in albumentations.Compose(steps).available_keys:
            own = getattr(pipeline, "processors", {}).get("bboxes")
            params = own.params if own else albumentations.BboxParams("pascal_voc", min_visibility=min_visible)
            params.format, params.label_fields, params.clip, params.filter_invalid_bboxes = "pascal_voc", [], True, True
        self.pipeline, self.moves = albumentations.Compose(steps, params, p=chance), params is not None

    def __call__(self, image: Tensor, objects: Instances) -> tuple[Tensor, Instances]:
        data = {"image": np.ascontiguousarray(image.permute(1, 2, 0).numpy())}
        if self.moves:  # a fifth column goes along with its box
            data["bboxes"] = torch.column_stack([objects.boxes, torch.arange(len(objects))]).numpy()
        result = self.pipeline(**data)
        if self.moves:
            rows = torch.tensor(np.asarray(result["bboxes"], np.float32).reshape(-1, 5))
            objects = _followed(objects, rows[:, :4], rows[:, 4].long())
        pixels = result["image"]  # ToTensorV2 has made a tensor of it already
        if not isinstance(pixels, Tensor):
            pixels = torch.tensor(np.atleast_3d(pixels).copy()).permute(2, 0, 1)
        return pixels, objects


class _Torchvision:
    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline

    def __call__(self, image: Tensor, objects: Instances) -> tuple[Tensor, Instances]:
        from torchvision import tv_tensors

        boxes = tv_tensors.BoundingBoxes(objects.boxes, format="XYXY", canvas_size=image.shape[1:])
        image, target = self.pipeline(tv_tensors.Image(image), {"boxes": boxes, "labels": torch.arange(len(objects))})
        if target["boxes"] is not boxes:
            objects = _followed(objects, target["boxes"].as_subclass(Tensor), target["labels"])
        return image.as_subclass(Tensor) if isinstance(image, Tensor) else image, objects


def _followed(objects: Instances, boxes: Tensor, rows: Tensor) -> Instances:
    """The `rows` of `objects` that a library has kept, with their new `boxes`."""
    if name := next((name for name, part in objects.fields.items() if isinstance(part, Field)), None):
        raise InputError(
            f"augment/transform moves the image, and its library cannot move the field {name}. Keep to changes of "
            "colour there, or write a function that calls Instances.transform."
        )
    return Instances(boxes, objects.labels[rows], None, selected(objects.fields, rows))
