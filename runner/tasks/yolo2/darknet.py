"""YOLOv2's networks: Tiny, Darknet-19, and the layers between a backbone and the head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.vision.backbones import Backbone

TINY, DARKNET19 = "tiny", "darknet19"


def scaled_channels(channels: int, width: float) -> int:
    """Multiply `channels` by `width` and round to a multiple of 8, which is what convolution kernels work in."""
    return 8 * max(round(channels * width / 8), 1)


def convolutions(inputs: int, outputs: Sequence[int], pool: bool = False) -> nn.Sequential:
    """Stack blocks of convolution, BatchNorm and leaky ReLU, from `inputs` channels through each of `outputs`.

    Kernels are 3x3, or 1x1 in a bottleneck between two wider layers. With `pool`, the last map's sides are halved.
    """
    layers: list[nn.Module] = []
    for i, channels in enumerate(outputs):
        kernel = 1 if 0 < i < len(outputs) - 1 and i % 2 else 3
        layers += [nn.Conv2d(inputs, channels, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(channels)]
        if pool and i == len(outputs) - 1:
            layers.append(nn.MaxPool2d(2))  # before the activation: the same result for a quarter of its work
        layers.append(nn.LeakyReLU(0.1, inplace=True))
        inputs = channels
    return nn.Sequential(*layers)


class Tiny(Backbone):
    """Tiny YOLO's backbone: seven convolutions that give one feature map at `stride`. `width` scales the channels."""

    def __init__(self, width: float, stride: int) -> None:
        super().__init__(mean=(0.5,) * 3, std=(0.25,) * 3)
        widths = [3, *(scaled_channels(16 * 2**i, width) for i in range(7))]
        self.stages = nn.Sequential(
            *(convolutions(widths[i], [widths[i + 1]], pool=2**i < stride) for i in range(6)),
            nn.ReplicationPad2d((0, 1, 0, 1)),
            nn.MaxPool2d(2, stride=1),
            convolutions(widths[6], [widths[7]]),
        )
        self.channels = [widths[7]]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return a list of the one feature map of `images`, uint8 (batch, 3, height, width)."""
        return [self.stages(self.normalise(images))]


class Darknet19(Backbone):
    """The 18 convolutions of Darknet-19 that come before its classifier.

    It gives feature maps at half of `stride` and at `stride`. `width` scales the channels.
    """

    STAGES = (32,), (64,), (128, 64, 128), (256, 128, 256), (512, 256, 512, 256, 512), (1024, 512, 1024, 512, 1024)

    def __init__(self, width: float, stride: int) -> None:
        super().__init__(mean=(0.5,) * 3, std=(0.25,) * 3)
        widths = [[scaled_channels(channels, width) for channels in stage] for stage in self.STAGES]
        inputs = [3, *(stage[-1] for stage in widths)]
        self.stages = nn.Sequential(*(convolutions(inputs[i], widths[i], pool=2**i < stride // 2) for i in range(5)))
        self.last = convolutions(inputs[5], widths[5])
        self.channels = inputs[-2:]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the fine and the coarse feature map of `images`, uint8 (batch, 3, height, width)."""
        fine = self.stages(self.normalise(images))
        return [fine, self.last(F.max_pool2d(fine, 2))]


class Passthrough(nn.Module):
    """YOLOv2's passthrough neck, which stacks each 2x2 cells of the finer maps onto the coarsest as channels.

    `channels` are those of the backbone's maps, finest first. `width` scales the neck's own channels.
    """

    def __init__(self, channels: list[int], width: float) -> None:
        super().__init__()
        wide, narrow = scaled_channels(1024, width), scaled_channels(64, width)
        self.deepen = convolutions(channels[-1], [wide, wide])
        self.narrow = nn.Sequential(
            nn.Conv2d(sum(channels[:-1]), narrow, 1, bias=False), nn.BatchNorm2d(narrow), nn.LeakyReLU(0.1, True)
        )
        self.merge = convolutions(wide + 4 * narrow, [wide])

    def forward(self, maps: list[Tensor], grid: tuple[int, int]) -> Tensor:
        """Merge `maps`, finest first, into one map whose rows and columns are `grid`."""
        fine = torch.cat([_resized(level, (2 * grid[0], 2 * grid[1])) for level in maps[:-1]], 1)
        stacked = F.pixel_unshuffle(self.narrow(fine), 2)
        merged: Tensor = self.merge(torch.cat([self.deepen(_resized(maps[-1], grid)), stacked], 1))
        return merged


class SingleMapNeck(nn.Module):
    """A neck of one convolution, for a backbone whose `channels` list a single map. `width` scales its output."""

    def __init__(self, channels: list[int], width: float) -> None:
        super().__init__()
        self.merge = convolutions(channels[0], [scaled_channels(1024, width)])

    def forward(self, maps: list[Tensor], grid: tuple[int, int]) -> Tensor:
        """Convolve the only one of `maps`, after resizing it to the rows and columns of `grid`."""
        merged: Tensor = self.merge(_resized(maps[0], grid))
        return merged


def _resized(level: Tensor, grid: tuple[int, int]) -> Tensor:
    """Resize a feature map to `grid`, since some of timm's models have no map at the stride that is wanted."""
    return level if level.shape[2:] == grid else F.interpolate(level, grid, mode="bilinear")
