"""Check labels against their images, in the same way for every format, and log the problems that are found."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from runner import InputError
from runner.data import images
from runner.data.formats.files import File, Folder, raise_if_passing, relative_name
from runner.data.labels import Box, Corners, LabelledImage, Labels
from runner.data.outlines import around
from runner.data.tables import Tables
from runner.errors import abridge

log = logging.getLogger(__name__)

ANNOUNCE_AT = 10_000  # images; checking this many takes some seconds, so the log says what is going on
CLIP_TOLERANCE = 0.05  # of an image's side; clipping more than this, and more than 2 pixels, is reported
MIN_SIDE = 0.001  # pixels; anything less has no width once it is stored as float32
MAX_WARNINGS = 20  # for one data set or split; further problems are logged at debug level


class UnlabelledError(InputError):
    """A subset has no usable labelled image. For a test split that the user did not ask for, this is only a note."""


class LabelChecker:
    """Collects the images of one subset into `Labels`, clipping or dropping bad boxes and noting the problems.

    Images are named by their path from the folder `top`. `origin` is the file or folder that stands for the subset in
    messages.
    """

    def __init__(self, top: Path, origin: Path) -> None:
        self.top, self.origin = top, origin
        self._images: list[LabelledImage] = []
        self._problems: list[str] = []
        self._seen: set[File] = set()
        self._prefixes: dict[Folder, str] = {}

    def name(self, path: Path) -> str:
        """`path` as messages and labels show it: relative to the data set's folder if it lies inside that."""
        return relative_name(self.top, path)

    def report(self, path: Path, problem: str) -> None:
        """Note a `problem` with the file or folder at `path`. It ends up in `Labels.problems`."""
        self._problems.append(f"{self.name(path)}: {problem}")

    def has_seen(self, image: File) -> bool:
        """Whether `image` was passed to `add`, even if it was then left out."""
        return image in self._seen

    def add(
        self,
        image: File,
        boxes: Sequence[Box],
        label_file: Path,
        stated_size: tuple[float, float] | None = None,
        normalized: bool = False,
        tables: Tables | None = None,
    ) -> bool:
        """Add an image with its boxes, and return whether it was kept. A repeated or unreadable one is not.

        Args:
            image: The image file, of which only the header is read.
            boxes: Its objects. Each is clipped to the image, and dropped if nothing is left of it or it is a repeat.
            label_file: Where the boxes were read, for messages.
            stated_size: The image's width and height according to the label file. A mismatch is reported.
            normalized: Whether the corners are fractions of the image's sides instead of pixels.
            tables: What else the file says of the image.
        """
        if image in self._seen:
            self.report(label_file, f"left out a repeat of {image.name}")
            return False
        self._seen.add(image)
        if len(self._seen) == ANNOUNCE_AT:
            log.info("Checking the labels of %s against its images, which is slow only the first time", self.origin)
        try:
            header = images.read_header(image.path)
        except images.UNREADABLE as error:
            raise_if_passing(error, image.path)
            self.report(image.path, f"left out, as it cannot be read ({error})")
            return False
        width, height = header.size
        if normalized:
            boxes = [box._replace(corners=_scaled(box.corners, width, height)) for box in boxes]
        boxes = self._each_once(self._in_order(boxes, image, label_file), image, label_file)
        if stated_size and stated_size != header.size:
            outcome = "its boxes were not rescaled"
            if _ignores_exif(boxes, stated_size, header):
                boxes = [box._replace(corners=_upright(box.corners, header)) for box in boxes]
                outcome = "its boxes were turned with it, as its EXIF says"
            claim = f"states {stated_size[0]:g}x{stated_size[1]:g} for an image of {width}x{height}"
            self.report(label_file, f"{claim} ({image.name}); {outcome}")
        kept = [inside for box in boxes if (inside := self._clipped(box, header.size, image, label_file, normalized))]
        if image.folder not in self._prefixes:
            self._prefixes[image.folder] = f"{self.name(image.folder.path)}/".removeprefix("./")
        name = self._prefixes[image.folder] + image.name
        self._images.append(LabelledImage(name, image.folder.size(image.name), kept, header.size, tables))
        return True

    def labels(self) -> Labels:
        """The labels of all images that were kept. Raises `UnlabelledError` if there are none."""
        if not self._images:
            why = abridge(self._problems, 2) or "it names none"
            raise UnlabelledError(f"No image of {self.origin} can be used: {why}. Each needs its file and its labels.")
        return Labels.pack(self._images, self._problems)

    def _in_order(self, boxes: Sequence[Box], image: File, label_file: Path) -> Sequence[Box]:
        """Some tools keep a box's corners in the order in which it was dragged."""
        if not (swapped := sum(box.corners[0] > box.corners[2] or box.corners[1] > box.corners[3] for box in boxes)):
            return boxes
        self.report(
            label_file,
            f"the corners of {swapped} box(es) in {image.name} are swapped, and were put in order; that is wrong if "
            "the file has a width and a height in place of a corner",
        )
        return [box._replace(corners=around([box.corners[:2], box.corners[2:]])) for box in boxes]

    def _each_once(self, boxes: Sequence[Box], image: File, label_file: Path) -> Sequence[Box]:
        """No detector can find one box twice, so a repeat would count as a miss."""
        distinct: dict[tuple[str, Corners, bool], Box] = {}
        for box in boxes:
            distinct.setdefault((box.name, box.corners, box.crowd), box)
        if repeats := len(boxes) - len(distinct):
            self.report(label_file, f"left out {repeats} repeated box(es) in {image.name}")
        return list(distinct.values())

    def _clipped(self, box: Box, size: tuple[int, int], image: File, label_file: Path, normalized: bool) -> Box | None:
        (left, top, right, bottom), (width, height) = box.corners, size
        if not normalized and 0 < max(box.corners) <= 1 and min(size) > 2:
            self.report(label_file, f"left out a {box.name} box within the first pixel; write pixels, not fractions")
            return None
        if 0 <= left < right - MIN_SIDE < right <= width and 0 <= top < bottom - MIN_SIDE < bottom <= height:
            return box
        inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        what = f"the {box.name} box ({', '.join(f'{value:g}' for value in box.corners)})"
        if min(inside[2] - inside[0], inside[3] - inside[1]) <= MIN_SIDE:
            self.report(label_file, f"left out {what}, which has no area in {image.name}")
            return None
        if any(
            abs(a - b) > max(2, CLIP_TOLERANCE * side) for a, b, side in zip(box.corners, inside, size * 2, strict=True)
        ):
            self.report(label_file, f"clipped {what}, which lies far outside {image.name} ({width}x{height})")
        return box._replace(corners=inside)


@functools.cache  # a command may build its task several times
def report(where: Path | str, problems: tuple[str, ...], rest: str = "are logged at debug level") -> None:
    """Log the `problems` of the data set or split `where`, once in a process.

    The first `MAX_WARNINGS` are warnings, and the others go to debug level. `rest` ends the sentence that tells the
    user where to find those.
    """
    for number, problem in enumerate(problems):
        log.log(logging.WARNING if number < MAX_WARNINGS else logging.DEBUG, "%s: %s", where, problem)
    if len(problems) > MAX_WARNINGS:
        log.warning("%s has %d more problems, which %s", where, len(problems) - MAX_WARNINGS, rest)


def _scaled(corners: Corners, width: int, height: int) -> Corners:
    return corners[0] * width, corners[1] * height, corners[2] * width, corners[3] * height


def _ignores_exif(boxes: Sequence[Box], stated_size: tuple[float, float], header: images.Header) -> bool:
    """Whether the labelling tool ignored the EXIF rotation: it states the stored size, and its boxes fit that."""
    return (
        header.orientation >= 5
        and stated_size == header.size[::-1]
        and all(box.corners[2] <= stated_size[0] + 1 and box.corners[3] <= stated_size[1] + 1 for box in boxes)
    )


def _upright(stored: Corners, header: images.Header) -> Corners:
    """Move a box from the stored image to the upright one, for EXIF orientations 5 to 8."""
    (top, left, bottom, right), (width, height) = stored, header.size
    if header.orientation in (6, 7):
        left, right = width - right, width - left
    if header.orientation in (7, 8):
        top, bottom = height - bottom, height - top
    return left, top, right, bottom
