"""What the built-in tasks share in saying where their settings have an effect."""

from collections.abc import Sequence
from typing import Literal

from runner import InputError, Section
from runner.errors import suggest
from runner.vision.backbones import SMALL
from runner.vision.encoders import BackboneModel

Uses = dict[str, Sequence[Literal["start", "train", "loss", "data", "eval", "predict", "annotate", "extract"]]]
"""What `Task.configure_uses` returns."""


def common_uses(augment: type[Section], *data_keys: str) -> Uses:
    """Return the uses of the keys of an `augment` section, of the seed, and of `model/pretrained`.

    `data/root`, the keys of groups and folds, and the further `data_keys` matter only where a split is read.
    """
    uses: Uses = {"model/pretrained": ("start",), "train/seed": ("train",)}
    uses |= {f"augment/{key}": ("train",) for key in augment.model_fields}
    uses |= {f"data/{key}": ("data",) for key in ("root", "group", "group_copies", "fold", *data_keys)}
    return uses


def unused_width(model: BackboneModel) -> Uses:
    """Say that `model/width` has no use if the `model` has a timm backbone, whose widths are its own."""
    return {} if model.backbone == SMALL else {"model/width": ()}


def chosen_classes(chosen: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return those of a model's `classes` that are `chosen` by `data/classes`, in the model's order, or else all.

    They differ only where `-m` narrows a trained model. A name that the model does not know is refused.
    """
    if unknown := [name for name in chosen if name not in classes]:
        raise InputError(f"data/classes: the model has no class {unknown[0]}. {suggest(unknown[0], classes)}")
    return [name for name in classes if not chosen or name in chosen]
