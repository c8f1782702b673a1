"""Run a trained task over files, and write its records and annotated copies."""

import itertools
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image

from runner.data import images
from runner.deploy import video
from runner.engine.devices import to_device, to_host
from runner.engine.serialization import as_json
from runner.engine.task import defines
from runner.engine.trained import Trained
from runner.errors import InputError
from runner.system import atomic

log = logging.getLogger(__name__)


T = TypeVar("T")
Record = dict[str, Any]
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")
BATCH = 8  # unless eval/batch_size says otherwise


@dataclass
class Summary:
    """What a prediction wrote, and which files it could not read."""

    file: Path
    """The JSON list of records."""
    records: int = 0
    copies: int = 0
    """The number of annotated images and videos."""
    unreadable: list[str] = field(default_factory=list)


class Predictor:
    """Predicts on files with the `trained` task, into the folder `output`. With `annotate`, it draws on copies of them
    too.
    """

    def __init__(self, trained: Trained, output: Path, annotate: bool) -> None:
        self.task, self.output, self.summary = trained.task, output, Summary(output / "predictions.json")
        self.placement, self.batch_size = trained.placed(), trained.config.eval.batch_size or BATCH
        self._errors: list[InputError] = []
        self.takes_images = defines(type(self.task), "read_image")
        self.annotates = annotate and defines(type(self.task), "annotate")
        # A threshold that the user chose replaces the one that validation found.
        best = trained.run.read().best if trained.run else None
        scores = trained.state.get("scores") or (best.scores if best else {})
        self.scores = scores | {"threshold": 0.0} if "model/threshold" in trained.altered else scores
        if not defines(type(self.task), "predict") or not (self.takes_images or defines(type(self.task), "read")):
            raise InputError(f"{type(self.task).__name__} cannot predict on files. Give it `read(path)` and `predict`.")

    def run(self, given: Sequence[Path]) -> Summary:
        """Predict on the `given` files and folders. A file that cannot be read is reported and skipped, and costs no
        other result.
        """
        suffixes = (*images.SUFFIXES, *VIDEO_SUFFIXES) if self.takes_images else None
        files = gather(given, suffixes, self.output)
        videos = {path: name for path, name in files.items() if self.takes_images and is_video(path)}
        of_images = self._images({path: name for path, name in files.items() if path not in videos})
        with atomic.replacing(self.summary.file) as file:  # written as it comes, since a video may be hours long
            file.write(b"[")
            for record in itertools.chain(of_images, *itertools.starmap(self._video, videos.items())):
                file.write(f"{',' if self.summary.records else ''}\n{json.dumps(as_json(record))}".encode())
                self.summary.records += 1
            file.write(b"\n]\n")
            if self._errors and not self.summary.records:  # earlier results are worth more than an empty list
                raise self._errors[0]
        return self.summary

    def _images(self, files: dict[Path, Path]) -> Iterator[Record]:
        for batch in _batches(self._samples(files), self.batch_size):
            for (path, image, _), record in zip(batch, self._predict([sample for *_, sample in batch]), strict=True):
                record = {"file": str(path), **record}
                if self.annotates:
                    name = files[path] if path.suffix.lower() in (".jpg", ".jpeg") else files[path].with_suffix(".png")
                    with atomic.replacing(self.output / name) as file:
                        annotated = self.task.annotate(image or _open(path), record, self.scores)
                        annotated.save(file, "PNG" if name.suffix == ".png" else "JPEG", quality=92)
                    self.summary.copies += 1
                yield record

    def _samples(self, files: Iterable[Path]) -> Iterator[tuple[Path, Image.Image | None, Any]]:
        for path in files:
            try:
                image = _open(path) if self.takes_images else None
                reads_files = defines(type(self.task), "read")
                yield (
                    path,
                    image,
                    self.task.read(path) if reads_files or not image else self.task.read_image(image, str(path)),
                )
            except InputError as error:
                self._skip(path, error)

    def _video(self, path: Path, name: Path) -> Iterator[Record]:
        try:
            with ExitStack() as stack:
                writer = (
                    stack.enter_context(video.writing(self.output / name.with_suffix(".mp4")))
                    if self.annotates
                    else None
                )
                for batch in _batches(video.frames(path), self.batch_size):
                    records = self._predict([self.task.read_image(frame.image, str(path)) for frame in batch])
                    for frame, record in zip(batch, records, strict=True):
                        if writer:
                            writer.add(frame, self.task.annotate(frame.image, record, self.scores))
                        yield {"file": str(path), "frame": frame.number, "seconds": frame.seconds, **record}
            self.summary.copies += self.annotates
        except InputError as error:
            self._skip(path, error)

    def _predict(self, samples: list[Any]) -> list[Record]:
        with torch.no_grad(), self.placement.autocast():
            records = self.task.predict(to_device(self.task.collate(samples, None), self.placement.device(0)))
        return list(to_host(records))

    def _skip(self, path: Path, error: InputError) -> None:
        if str(error) not in map(str, self._errors):
            log.warning("%s", error)
            self._errors.append(error)
        self.summary.unreadable.append(str(path))


def _open(path: Path) -> Image.Image:
    return Image.fromarray(images.read_image(path))


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while batch := list(itertools.islice(items, size)):
        yield batch


def is_video(path: Path) -> bool:
    """Whether the suffix of `path` is a video's."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def gather(given: Sequence[Path], suffixes: Collection[str] | None, output: Path) -> dict[Path, Path]:
    """Find the files among the `given` paths, and give each a name of its own below the folder `output`.

    Of a folder, the files with these `suffixes` are taken, or all of them for None.
    """
    found: dict[Path, Path] = {}
    seen: set[Path] = set()
    taken: set[str] = set()
    for path in given:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give images, videos or folders of them.")
        if (path if path.is_dir() else path.parent).resolve().is_relative_to(output.resolve()):
            raise InputError(
                f"{path} is in the output folder, where its copy could replace it. Choose another --output."
            )
        files = _below(path, suffixes, output) if path.is_dir() else {path: Path(path.name)}
        if not files:
            raise InputError(f"{path} holds no file to predict on ({', '.join(suffixes or ['any'])}).")
        for file, name in files.items():
            if file.resolve() not in seen:
                seen.add(file.resolve())
                found[file] = _unused(name, taken)
    return found


def _below(folder: Path, suffixes: Collection[str] | None, output: Path) -> dict[Path, Path]:
    named = {path: path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        path: name
        for path, name in named.items()
        if (suffixes is None or path.suffix.lower() in suffixes)
        and not any(part.startswith(".") for part in name.parts)
        and not path.parent.resolve().is_relative_to(output.resolve())
    }


def _unused(name: Path, taken: set[str]) -> Path:
    """Two inputs may share a name, or differ only in a suffix that their copies will not keep."""
    candidate, number = name, 1
    while (key := str(candidate.with_suffix("")).lower()) in taken:
        number += 1
        candidate = name.with_stem(f"{name.stem}-{number}")
    taken.add(key)
    return candidate
