"""Changes to a uint8 image of (3, height, width) that leave its boxes where they are."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def recolour(image: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """Apply three gains, for each of which 1 changes nothing."""
    gain = brightness * contrast
    mean = int(image.numpy().sum()) / image.numel()  # an integer sum does not depend on the number of threads
    pixels = image.float()
    grey = (pixels[0] + pixels[1] + pixels[2]) * (gain * (1 - saturation) / 3) + brightness * (1 - contrast) * mean
    return _as_bytes(pixels.mul_(gain * saturation).add_(grey))


def shift_hue(image: Tensor, turns: float) -> Tensor:
    """Rotate colours about the grey axis, which is far quicker than going through HSV. 1/3 takes red to green."""
    own, previous, following = ((1 + 2 * math.cos(math.tau * (turns - i / 3))) / 3 for i in range(3))
    pixels = image.contiguous().float()
    mixed = (pixels * own).add_(pixels.roll(1, 0), alpha=previous).add_(pixels.roll(-1, 0), alpha=following)
    return _as_bytes(mixed)


def blur(image: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur, with its standard deviation in pixels."""
    reach = math.ceil(3 * sigma)
    weights = (-0.5 * (torch.arange(-reach, reach + 1) / sigma).square()).softmax(0).tolist()
    pixels = F.pad(image.contiguous().float(), (reach,) * 4, mode="replicate")
    for axis in (1, 2):  # sums of shifted views: a convolution would compile a kernel for each size
        views = [pixels.narrow(axis, start, image.shape[axis]) for start in range(len(weights))]
        pixels = torch.zeros_like(views[0])
        for view, weight in zip(views, weights, strict=True):
            pixels.add_(view, alpha=weight)
    return _as_bytes(pixels)


def _as_bytes(pixels: Tensor) -> Tensor:
    return pixels.round_().clamp_(0, 255).to(torch.uint8)
