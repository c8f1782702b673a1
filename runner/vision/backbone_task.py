"""What the tasks with a backbone share: choosing a published one, listing its layers and caching its features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from torch import nn

from runner import Task
from runner.data.decoding import ImageCache
from runner.data.inspection.samples import check_images
from runner.vision import hub, timm_models, vit
from runner.vision.backbones import SMALL, Backbone, SmallBackbone, TimmBackbone
from runner.vision.feature_cache import FeatureCache
from runner.vision.necks import FusionNeck, Neck


class BackboneTask(Task):
    """The base class of tasks that have a `Backbone` in `backbone`, and an `image_cache`.

    They keep their `augment` section under that name, and their `model` section in `settings`.
    """

    augment: Any
    image_cache: ImageCache
    _recent_inputs: int | None = None  # the feature cache's `recent`

    def load_pretrained(self) -> None:
        """Load the backbone's published weights, if `model/pretrained` asks for them."""
        model: Any = self.settings
        if model.pretrained and isinstance(self.backbone, Backbone):
            self.backbone.load_pretrained()

    def configure_layers(self) -> Sequence[Iterable[nn.Parameter]]:
        """Return the parameters of each of the backbone's layers, from its input to its output."""
        return [] if (backbone := self._own_backbone()) is None else backbone.layers()

    def configure_checks(self, datasets: Mapping[str, Any]) -> None:
        """Refuse images among `datasets` that cannot be decoded, and warn of flat ones and of copies."""
        check_images(datasets)

    def train(self, mode: bool = True) -> Self:
        """Switch to train `mode`. Under `augment/views`, the backbone gets the cache's memory that images leave."""
        if getattr(self.augment, "views", 0) and (backbone := self._own_backbone()) is not None:
            cache = backbone.feature_cache = backbone.feature_cache or FeatureCache()
            cache.budget, cache.folder = self.cache_bytes - self.image_cache.nbytes, self.feature_cache_folder
            cache.recent = self._recent_inputs
        return super().train(mode)

    def _own_backbone(self) -> Backbone | None:
        """The backbone, which may be wrapped in a feature pyramid. A subclass may have put any module in its place."""
        parts = self._modules.get("backbone") or nn.Identity()
        return next((part for part in parts.modules() if isinstance(part, Backbone)), None)


def describe_backbone(model: object) -> dict[str, Any]:
    """Return the entries of a task's `info` from which the backbone of the section `model` is built with no network."""
    name = getattr(model, "backbone", None)
    return {"backbone": vit.describe(name)} if isinstance(name, str) and hub.is_hub_name(name) else {}


def backbone_and_neck(
    model: Any, depth: int, size: tuple[int, int], stride: int, info: Mapping[str, Any]
) -> tuple[Backbone, Neck | FusionNeck]:
    """Build the two networks that `merged_map` joins, with random weights.

    Args:
        model: A section with the keys `backbone`, `width`, `neck` and `neck_width`.
        depth: The residual blocks in a stage of the `small` backbone.
        size: The input's width and height in pixels.
        stride: Input pixels to a cell of the neck's map.
        info: The task's `info`, with the entries of `describe_backbone`.
    """
    fuses = model.neck == "fusion" or (model.neck == "auto" and hub.is_hub_name(model.backbone))
    backbone = (
        SmallBackbone(model.width, depth, stride)
        if model.backbone == SMALL
        else published_backbone(model.backbone, size, stride, info, for_fusion=fuses)
    )
    if fuses:
        return backbone, FusionNeck(backbone.channels, model.neck_width, stride)
    return backbone, Neck(backbone.channels, model.neck_width)


def published_backbone(
    name: str,
    size: tuple[int, int],
    stride: int,
    info: Mapping[str, Any],
    built_in: Sequence[str] = (SMALL,),
    for_fusion: bool = False,
) -> Backbone:
    """Build a backbone of timm or of transformers, with random weights.

    Args:
        name: Its name in timm or on the Hub, or its folder.
        size: The input's width and height in pixels.
        stride: Maps finer than this are not needed.
        info: The task's `info`, with the entries of `describe_backbone`.
        built_in: The task's own backbones, which the error for a misspelt name may suggest.
        for_fusion: Whether it feeds a `FusionNeck`, which takes a timm ViT's blocks from all depths.
    """
    if hub.is_hub_name(name):
        return vit.HubViT(name, info.get("backbone"))
    timm_models.check_name(name, built_in)
    if for_fusion and (shape := timm_models.patch_and_depth(name, size)):
        return vit.TimmViT(name, size, *shape)
    return TimmBackbone(name, size, stride, built_in)
