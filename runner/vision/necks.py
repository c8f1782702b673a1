"""Necks: layers that merge a backbone's feature maps into one."""

from torch import Tensor, nn
from torch.nn import functional as F

from runner.vision.backbones import convolution


class Neck(nn.Module):
    """A top-down feature pyramid that merges a backbone's maps into one map of `width` channels.

    `channels` are those of the backbone's maps, finest first.
    """

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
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
