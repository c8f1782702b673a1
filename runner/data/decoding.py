"""How a split's images are decoded: no larger than the network can use, and only once if they fit the cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from runner.data.image_cache import ImageCache, SharedImages
from runner.data.images import JPEG_SUFFIXES, Pixels, Sizes

REDUCTIONS = 2, 4, 8  # the divisors of a side that libjpeg offers


class Demand(NamedTuple):
    """What samples can ask of each image."""

    names: NDArray[np.str_]  # (images,)
    sizes: Sizes
    steps: NDArray[np.float64]  # (images,), the fewest of its pixels to one of the input's, along either axis


@dataclass(frozen=True, eq=False)
class Decoder:
    """By default it decodes whole images, every time."""

    reductions: NDArray[np.int64] | None = None
    shared: SharedImages | None = None

    @classmethod
    def of(cls, demand: Demand, split: str, cache: ImageCache, budget: int) -> Self:
        reductions = np.ones(len(demand.names), np.int64)
        for reduction in REDUCTIONS:
            reductions[demand.steps >= reduction] = reduction
        # Sides that do not divide cost a resampling, which takes longer than halving saves.
        reductions[(reductions == 2) & (demand.sizes % 2).any(1)] = 1
        # By name, so that the room which a split needs is known without opening its files again.
        reductions[[not name.lower().endswith(JPEG_SUFFIXES) for name in demand.names.tolist()]] = 1
        return cls(reductions, cache.reserve(f"{split} images", -(-demand.sizes // reductions[:, None]), budget))

    def pixels(self, index: int, read: Callable[[int], Pixels]) -> Pixels:
        """`read` takes a reduction, as `read_image` does. The result may be read-only."""
        decode = functools.partial(read, 1 if self.reductions is None else int(self.reductions[index]))
        return decode() if self.shared is None else self.shared.get(index, decode)
