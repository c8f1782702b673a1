"""Necks: layers that merge a backbone's feature maps into one."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.vision.backbones import Residual, convolution
from runner.vision.vit import CELL

NeckKind = Literal["auto", "pyramid", "fusion"]
DROPOUT = 0.1  # the share of a backbone's channels that a fusion neck does not see in a training sample


class Neck(nn.Module):
    """A top-down feature pyramid that merges a backbone's maps into one map of `width` channels.

    `channels` are those of the backbone's maps, finest first.
    """

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.width = width
        self.laterals = nn.ModuleList(convolution(inputs, width, kernel=1) for inputs in reversed(channels))
        self.mixers = nn.ModuleList(convolution(width, width) for _ in channels[1:])
        self.output = convolution(width, width)

    def forward(self, maps: list[Tensor], grid: tuple[int, int]) -> Tensor:
        """Merge `maps`, finest first, into one map whose rows and columns are `grid`."""
        x, *finer = (lateral(level) for lateral, level in zip(self.laterals, reversed(maps), strict=True))
        for mixer, level in zip(self.mixers, finer, strict=True):
            x = mixer(level + F.interpolate(x, level.shape[2:]))
        merged: Tensor = self.output(x if x.shape[2:] == grid else F.interpolate(x, grid))
        return merged


class Standardisation(nn.BatchNorm2d):
    """Batch normalisation of `channels`, with no learnt scale or shift."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        """Standardise `x`. ONNX's exporter needs a scale and a shift to tell the number of channels."""
        if not torch.onnx.is_in_onnx_export():
            return super().forward(x)
        ones, zeros = x.new_ones(self.num_features), x.new_zeros(self.num_features)
        return F.batch_norm(x, self.running_mean, self.running_var, ones, zeros, eps=self.eps)


class FusionNeck(nn.Module):
    """A neck for a ViT, whose maps know what things are but have only one cell for each patch.

    It mixes the maps, of `channels` each, in `width` channels. Then it raises them to `stride`, in half as many, and
    adds the edges that a few convolutions find in the image itself.
    """

    def __init__(self, channels: list[int], width: int, stride: int) -> None:
        super().__init__()
        self.width, self.zoom = width // 2, CELL // stride
        self.entry = nn.Sequential(
            Standardisation(sum(channels)),  # a ViT has a few huge channels, whose dropout would be loud
            nn.Dropout2d(DROPOUT),
            convolution(sum(channels), width, kernel=1),
            Residual(width),
        )
        self.context = nn.Sequential(convolution(width, width, stride=2), Residual(width), Residual(width))
        self.up = nn.Sequential(Residual(width), nn.Conv2d(width, self.width * self.zoom**2, 1))
        thin = max(width // 3, 4)
        self.detail = nn.Sequential(
            convolution(3, thin, kernel=5, stride=4),
            convolution(thin, thin, stride=stride // 4),
            convolution(thin, self.width, kernel=1)[:2],
        )
        self.output = convolution(self.width, self.width)
        self._start_from_the_backbone()

    @torch.no_grad()
    def _start_from_the_backbone(self) -> None:
        """Begin with quiet branches, and with a patch's cells all alike, so that a short run learns from its start."""
        residuals = [module for module in self.modules() if isinstance(module, Residual)]
        for branch in (*(residual.branch for residual in residuals), self.detail[-1]):
            nn.init.constant_(branch.get_parameter("1.weight"), 0.1)
        nn.init.constant_(self.context.get_parameter("0.1.weight"), 0.3)
        weight, cells = self.up.get_parameter("1.weight"), self.zoom**2
        weight.copy_(weight[::cells].repeat_interleave(cells, 0))
        self.up.get_parameter("1.bias").zero_()

    def forward(self, maps: list[Tensor], images: Tensor) -> Tensor:
        """Merge the backbone's `maps` with their `images`, uint8 (batch, 3, height, width), into one map."""
        cells = [-(-int(side) // CELL) for side in images.shape[2:]]
        maps = [
            level if list(level.shape[2:]) == cells else F.interpolate(level, cells, mode="bilinear") for level in maps
        ]
        x = self.entry(torch.cat(maps, 1))
        x = F.pixel_shuffle(self.up(x + F.interpolate(self.context(x), cells)), self.zoom)
        detail = self.detail(((images.float() - 128) / 64).contiguous(memory_format=torch.channels_last))
        merged: Tensor = self.output(F.relu(x[:, :, : detail.shape[2], : detail.shape[3]] + detail))
        return merged


def merged_map(backbone: nn.Module, neck: nn.Module, images: Tensor, stride: int) -> Tensor:
    """Pass `images` through the `backbone` and the `neck`, to one map with a cell for every `stride` pixels."""
    grid = tuple((side + stride - 1) // stride for side in images.shape[2:])
    merged: Tensor = neck(backbone(images), images if isinstance(neck, FusionNeck) else grid)
    return merged
