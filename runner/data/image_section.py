"""What the `data` sections of `classify`, `siamese` and `keypoints` share."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from runner import Section
from runner.data.section import Names, width_and_height

Side = Annotated[int, Field(ge=32, le=4096)]
Sides = Annotated[tuple[Side, Side], BeforeValidator(width_and_height)]
Framing = Literal["crop", "stretch", "letterbox"]


class FolderData(Section):
    """Where the images are, which of them are held out, and how the network sees them."""

    root: Path
    """A folder with a folder of images for each class, or with `train`, `val` and `test` folders that are so."""
    size: Sides = (224, 224)
    """The network's input in pixels, width first: `224`, `144 192` or `144x192`."""
    classes: Names = ()
    """The class folders to use, in this order. By default all of them, sorted by name."""
    fit: Framing = "crop"
    """How an image is brought to `size`: its middle is cut out, it is stretched, or it is padded."""
    test_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    """In a set with no splits, the share of the images that is held out as `test`."""
    val_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """In a set with no `val`, the share of the images left for training that is held out as `val`."""
