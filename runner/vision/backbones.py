"""Networks that turn uint8 images into feature maps: a small built-in one, or any of timm's."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from runner.vision import timm_models

SMALL = "small"


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )


class Backbone(nn.Module):
    """Gives (batch, channels, rows, columns) maps, finest first, none finer than the stride that it was built for."""

    channels: list[int]
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        pixels = images.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std)
        return pixels.contiguous(memory_format=torch.channels_last)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = convolution(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.branch(x)
        return x + change


class SmallBackbone(Backbone):
    """Four stages, at strides 4 to 32. It goes to stride 4 at once, as large maps cost a CPU the most."""

    def __init__(self, width: int, depth: int, stride: int) -> None:
        super().__init__(mean=(0.5,) * 3, std=(0.25,) * 3)
        widths = [width, 2 * width, 3 * width, 4 * width]
        entries = [convolution(3, width, kernel=5, stride=4)]
        entries += [convolution(inputs, outputs, stride=2) for inputs, outputs in pairwise(widths)]
        self.stages = nn.ModuleList(
            nn.Sequential(entry, *(Residual(channels) for _ in range(blocks)))
            for entry, channels, blocks in zip(entries, widths, (depth - 1, depth, depth, depth), strict=True)
        )
        self.channels = [channels for i, channels in enumerate(widths) if 4 * 2**i >= stride]

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = self.normalise(images), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps[-len(self.channels) :]


class TimmBackbone(Backbone):
    def __init__(self, name: str, size: tuple[int, int], stride: int, built_in: Sequence[str] = (SMALL,)) -> None:
        """`built_in` are the task's own backbones, which a misspelt name may have meant."""
        timm_models.check_name(name, built_in)
        net = timm_models.create_model(name, size, features_only=True, pretrained=False)
        super().__init__(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
        self.name, self.size, self.net = name, size, net
        reductions = net.feature_info.reduction()
        self.levels = [i for i, reduction in enumerate(reductions) if reduction >= min(stride, max(reductions))]
        self.channels = [net.feature_info.channels()[i] for i in self.levels]
        self.channels_at_end = getattr(net, "output_fmt", None) == "NHWC"
        self._dry_run()

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.net(self.normalise(images))
        return [maps[i].permute(0, 3, 1, 2) if self.channels_at_end else maps[i] for i in self.levels]

    def load_pretrained(self) -> None:
        pretrained = timm_models.create_model(self.name, self.size, features_only=True, pretrained=True)
        self.net.load_state_dict(pretrained.state_dict())

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _dry_run(self) -> None:
        """Refuse a size that the network cannot take, and freeze the weights that its maps do not depend on.

        Some models keep parts of their classifier, which would count as weights to train.
        """
        with timm_models.trial_image(self.name, self.size, self.net) as image:
            maps = self.eval()(image)
        self.train()
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad([level.sum() for level in maps], parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
