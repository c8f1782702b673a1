"""The `data` section of a detector."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from runner import Section

Side = Annotated[int, Field(ge=64, le=4096)]


class DetectionData(Section):
    """Where the images and labels are, and how the network sees them."""

    root: Annotated[Literal["generated:shapes"] | Path, Field(union_mode="left_to_right")]
    """A Pascal VOC folder, or `generated:shapes` for a built-in set that needs no download."""
    size: tuple[Side, Side] = (512, 512)
    """The network's input in pixels, width first: `320`, `320 240` or `320x240`. Images are stretched to it."""
    classes: tuple[str, ...] = ()
    """The classes to detect, in this order; other objects are background. By default all of them, sorted by name."""

    @field_validator("size", mode="before")
    @classmethod
    def _width_and_height(cls, size: Any) -> list[str]:
        parts = size if isinstance(size, list | tuple) else [size]
        sides = re.split(r"\s*[xX\u00d7,]\s*|\s+", " ".join(map(str, parts)).strip())
        if len(sides) > 2:
            raise ValueError("write one side, or a width and a height, such as 320 or 320x240")
        return sides * 2 if len(sides) == 1 else sides

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if repeated := sorted({name for name in classes if classes.count(name) > 1}):
            raise ValueError(f"name {', '.join(repeated)} only once")
        return classes
