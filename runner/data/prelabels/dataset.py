"""Make a data set of a detector's records: name and copy the images, and choose the boxes."""

import functools
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from runner.data import images
from runner.data.formats.files import caseless
from runner.data.prelabels.folder import LabelFolder, digest
from runner.data.prelabels.writers import RESERVED_STEMS, WRITERS, Found, Photo
from runner.errors import InputError, abridge

log = logging.getLogger(__name__)

COPIED = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # what labelling tools open
MAX_STEM_BYTES = 200  # of the 255 that a file name may have
MIN_SIDE = 0.02  # pixels; a thinner box may have no width once it is rounded
_UNFIT = re.compile("^[.\\s]|\\s$|^__MACOSX|[\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
"""What would hide a file from readers, or break a line or an XML file that names it."""


class Prelabels:
    """A data set of photos with a model's boxes.

    Args:
        top: The folder to write it to.
        format: One of `WRITERS`.
        classes: The model's class names, in order.
        threshold: The least score of a box that becomes a label.
        origin: A sentence that says which model made the labels.
    """

    def __init__(self, top: Path, format: str, classes: Sequence[str], threshold: float, origin: str) -> None:
        self.writer, self.classes, self.threshold, self.origin = WRITERS[format], classes, threshold, origin
        self.photos: list[Photo] = []
        self._folder, self._numbers = LabelFolder(top), {name: number for number, name in enumerate(classes)}
        self._stems: dict[Path, str] = {}
        self._taken = set(RESERVED_STEMS)
        self._digest = functools.cache(digest)  # a video has many frames
        if (forbidden := self.writer.forbidden) and (unfit := [n for n in classes if not n or forbidden.search(n)]):
            raise InputError(f"{format} labels cannot hold the class {abridge(map(repr, unfit))}. Use --format coco.")

    @contextmanager
    def writing(self, files: Mapping[Path, Path]) -> Iterator[None]:
        """Write what the block adds, when it ends. `files` holds each input's path from the folder that was given.

        All images go into one folder, because many tools pair an image with its labels by the stem alone.
        """
        counts = Counter(caseless(name.stem) for name in files.values())
        for path, name in sorted(files.items(), key=lambda item: counts[caseless(item[1].stem)] > 1):
            folders = name.parts[:-1] if counts[caseless(name.stem)] > 1 else ()
            self._stems[path] = self._unused("_".join([*folders, name.stem]))
        with self._folder.replacing(files):
            yield
            for file, text in self.writer.files(self.photos, self.classes, self.origin):
                self._folder.add(file, text.encode())
        if renamed := [f"{path} as {new}" for path, new in self._stems.items() if new != path.stem]:
            log.info("Labelled %s, so that each name is fit for a label file of its own.", abridge(renamed, 3))

    def add(self, path: Path, frame: int | None, image: Image.Image, record: Mapping[str, Any]) -> str:
        """Add the upright `image` with its `record`, and return the path of its copy from the data set's folder.

        `path` is the file that it came from, and `frame` its number if that holds several.
        """
        objects = list(self._objects(path, record, image.size))
        content, suffix = _image_file(path, frame, image)
        name = (self._stems[path] if frame is None else self._unused(f"{self._stems[path]}-frame-{frame:06}")) + suffix
        self._folder.add(f"{self.writer.images}/{name}", content, self._digest(path) or "unknown")
        self.photos.append(Photo(name, *image.size, objects))
        return f"{self.writer.images}/{name}"

    def _objects(self, path: Path, record: Mapping[str, Any], size: tuple[int, int]) -> Iterator[Found]:
        if missing := [key for key in ("boxes", "scores", "labels") if key not in record]:
            raise InputError(f"--format writes a detector's boxes, and this model's records have no {missing[0]}.")
        for box, score, name in zip(record["boxes"], record["scores"], record["labels"], strict=True):
            if score is not None and score < self.threshold:
                continue
            if name not in self._numbers:
                raise InputError(f"The label {name!r} in {path} is none of the classes {abridge(self.classes)}.")
            if score is not None and None not in box:  # which is how JSON holds NaN
                left, top, right, bottom = (min(max(v, 0), side) for v, side in zip(box, size * 2, strict=True))
                if min(right - left, bottom - top) >= MIN_SIDE:
                    yield Found(self._numbers[name], (left, top, right, bottom), score)
                    continue
            log.warning("Left out the %s box %s of %s, which is not finite or has no area there.", name, box, path)

    def _unused(self, wanted: str) -> str:
        """Reserve a stem that is like `wanted`, and unlike all others on any file system."""
        short = wanted.encode(errors="replace")
        if len(short) > MAX_STEM_BYTES:  # the end tells frames and photos apart
            wanted = short[-MAX_STEM_BYTES:].decode(errors="ignore")
        candidate = fit = _UNFIT.sub("_", wanted)
        number = 1
        while caseless(candidate) in self._taken:
            number += 1
            candidate = f"{fit}-{number}"
        self._taken.add(caseless(candidate))
        return candidate


def _image_file(path: Path, frame: int | None, image: Image.Image) -> tuple[bytes, str]:
    """The content and suffix of a file that every tool shows as `image`. That is the file at `path` if possible.

    Some tools turn a photo as its EXIF says and others do not, so such a photo is stored upright, with no EXIF.
    """
    suffix = path.suffix.lower()
    if frame is None and suffix in COPIED and path.is_file():
        with suppress(*images.UNREADABLE):  # its content is of a format that data sets do not take
            if images.read_header(path) == (image.size, 1):
                return path.read_bytes(), path.suffix
    is_lossy = suffix in images.JPEG_SUFFIXES or suffix not in images.readable_suffixes()  # the latter is a video
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if is_lossy else "PNG", quality=95, subsampling=0)
    jpeg_suffix = path.suffix if suffix in COPIED else ".jpg"
    return buffer.getvalue(), jpeg_suffix if is_lossy else ".png"
