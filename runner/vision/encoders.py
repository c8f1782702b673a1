"""Networks that turn each uint8 image into one vector, and what every `model` section says of its backbone."""

from collections.abc import Iterable
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from runner import Section
from runner.vision import timm_models
from runner.vision.backbones import SMALL, Backbone, SmallBackbone, TimmBackbone

SMALL_DEPTH = 1


class BackboneModel(Section):
    backbone: str = SMALL
    """`small` (built in, quick on a CPU), or a timm model such as `resnet18.a1_in1k`."""
    pretrained: bool = False
    """Start a timm backbone from its published weights, which are downloaded when a run begins."""
    width: Annotated[int, Field(ge=4, le=256)] = 32
    """Channels of the `small` backbone's first stage. Its other stages have 2, 3 and 4 times as many."""

    @model_validator(mode="after")
    def _weights_exist(self) -> Self:
        if self.pretrained and self.backbone == SMALL:
            raise ValueError("the small backbone has no pretrained weights; name a timm model as model/backbone")
        return self


class EncoderModel(BackboneModel):
    grid: Annotated[int, Field(ge=1, le=16)] = 1
    """The last feature map is averaged in this many cells a side. Above 1 the head sees where things are."""


class SmallEncoder(SmallBackbone):
    def __init__(self, width: int, grid: int) -> None:
        super().__init__(width, SMALL_DEPTH, stride=32)
        self.grid, self.length = grid, self.channels[-1] * grid**2

    def features(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(self(images)[-1], self.grid).flatten(1)


class GridEncoder(TimmBackbone):
    def __init__(self, name: str, size: tuple[int, int], grid: int) -> None:
        super().__init__(name, size, stride=32)
        self.grid, self.length = grid, self.channels[-1] * grid**2

    def features(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(self(images)[-1], self.grid).flatten(1)


class TimmEncoder(Backbone):
    """A whole model less its classifier, so that it pools as it was trained to."""

    def __init__(self, name: str, size: tuple[int, int]) -> None:
        timm_models.check_name(name, [SMALL])
        net = timm_models.create_model(name, size, features_only=False, pretrained=False)
        super().__init__(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
        self.name, self.size, self.net = name, size, net
        self.length = self._dry_run()

    def features(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.net(self.normalise(images))
        return pooled

    def load_pretrained(self) -> None:
        pretrained = timm_models.create_model(self.name, self.size, features_only=False, pretrained=True)
        self.net.load_state_dict(pretrained.state_dict())

    @torch.no_grad()
    def _dry_run(self) -> int:
        """The length of the vector, which not every model states rightly."""
        with timm_models.trial_image(self.name, self.size, self.net) as image:
            features = self.eval().features(image)
        self.train()
        return features.shape[1]


def encoder(model: EncoderModel, size: tuple[int, int]) -> SmallEncoder | GridEncoder | TimmEncoder:
    """Its `features(images)` has the shape (batch, `length`)."""
    if model.backbone == SMALL:
        return SmallEncoder(model.width, model.grid)
    return TimmEncoder(model.backbone, size) if model.grid == 1 else GridEncoder(model.backbone, size, model.grid)


def backbone_and_head(task: nn.Module) -> dict[str, Iterable[nn.Parameter]]:
    """A task's parameter groups: `head` is all that the backbone does not hold."""
    parameters = dict(task.named_parameters())
    return {
        "backbone": [parameter for name, parameter in parameters.items() if name.startswith("backbone.")],
        "head": [parameter for name, parameter in parameters.items() if not name.startswith("backbone.")],
    }
