"""Run a trained task over files, and write its records and annotated copies."""

import errno
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image

from runner.data import images
from runner.deploy import video
from runner.deploy.inputs import Inputs, gather
from runner.deploy.overrides import measured_scores
from runner.engine.devices import to_device, to_host
from runner.engine.serialization import as_json
from runner.engine.task import defines
from runner.engine.trained import Trained
from runner.errors import InputError
from runner.system import atomic

log = logging.getLogger(__name__)


T = TypeVar("T")
Record = dict[str, Any]
BATCH = 8  # unless eval/batch_size says otherwise


@dataclass
class Summary:
    """What a prediction wrote, and what it left out."""

    file: Path
    """The JSON list of records."""
    records: int = 0
    copies: int = 0
    """The number of annotated images and videos."""
    ignored: int = 0
    """The number of files and folders that are no input, such as text files among photos."""
    unreadable: list[str] = field(default_factory=list)
    """The inputs that have no record."""
    incomplete: list[str] = field(default_factory=list)
    """The inputs that have records, but not all of them, or not their copy."""


class _Still(NamedTuple):
    """A file that is no video, or one frame of it, with the task's sample of it."""

    path: Path
    frame: int | None  # None unless the file holds several
    image: Image.Image | None
    sample: Any


class Predictor:
    """Predicts on files with the `trained` task, into the folder `output`. With `annotate`, it draws on copies of them
    too.
    """

    def __init__(self, trained: Trained, output: Path, annotate: bool) -> None:
        self.task, self.output, self.summary = trained.task, output, Summary(output / "predictions.json")
        self.placement, self.batch_size = trained.placed(), trained.config.eval.batch_size or BATCH
        self._errors: dict[Path, Exception] = {}  # the first of each input
        self._logged: set[str] = set()
        self.takes_images, self.reads_files = (defines(type(self.task), name) for name in ("read_image", "read"))
        self.annotates = annotate and defines(type(self.task), "annotate")
        self.scores = measured_scores(trained)
        if (chosen := trained.settings.get("model/threshold")) and not chosen.removes:
            self.scores["threshold"] = 0.0  # the records hold only what passes the user's, so all of it is drawn
        if not defines(type(self.task), "predict") or not (self.takes_images or self.reads_files):
            raise InputError(f"{type(self.task).__name__} cannot predict on files. Give it `read(path)` and `predict`.")

    def run(self, given: Sequence[Path]) -> Summary:
        """Predict on the `given` files and folders. What cannot be read is reported and skipped, and costs no other
        result.
        """
        inputs = gather(
            given, {*images.readable_suffixes(), *video.SUFFIXES} if self.takes_images else None, self.output
        )
        inputs.report_ignored()
        for path, message in inputs.unreadable.items():
            self._fail(path, InputError(message))
        videos = {
            p: name for p, name in inputs.files.items() if self.takes_images and p.suffix.lower() in video.SUFFIXES
        }
        of_stills = self._stills([path for path in inputs.files if path not in videos], inputs)
        predicted: set[Path] = set()
        with atomic.replacing(self.summary.file) as file:  # written as it comes, since a video may be hours long
            file.write(b"[")
            for path, record in itertools.chain(of_stills, *itertools.starmap(self._video, videos.items())):
                file.write(f"{',' if self.summary.records else ''}\n{json.dumps(as_json(record))}".encode())
                self.summary.records += 1
                predicted.add(path)
            file.write(b"\n]\n")
            if not self.summary.records:  # earlier results are worth more than an empty list
                raise next(iter(self._errors.values()))
        self.summary.ignored = len(inputs.ignored)
        for path in self._errors:
            (self.summary.incomplete if path in predicted else self.summary.unreadable).append(str(path))
        return self.summary

    def _stills(self, paths: Iterable[Path], inputs: Inputs) -> Iterator[tuple[Path, Record]]:
        for batch in _batches(itertools.chain.from_iterable(map(self._read, paths)), self.batch_size):
            for still, found in zip(batch, self._predict([still.sample for still in batch]), strict=True):
                record = {"file": str(still.path)} | ({} if still.frame is None else {"frame": still.frame}) | found
                if self.annotates:
                    name = inputs.files[still.path]
                    if still.frame:
                        name = inputs.unused_name(name.with_stem(f"{name.stem}-frame-{still.frame}"))
                    self._write_copy(still, record, name)
                yield still.path, record

    def _read(self, path: Path) -> Iterator[_Still]:
        """The samples of a file: one, or one for each frame of an animation or page of a TIFF."""
        with self._reporting(path):
            if self.reads_files:
                yield _Still(path, None, None, self.task.read(path))
                return
            for frame, pixels in images.read_frames(path):
                with self._reporting(path):
                    if isinstance(pixels, InputError):
                        raise pixels
                    image = Image.fromarray(pixels)
                    yield _Still(path, frame, image, self.task.read_image(image, str(path)))

    def _write_copy(self, still: _Still, record: Record, name: Path) -> None:
        annotated = None
        with self._reporting(still.path):
            image = still.image or Image.fromarray(images.read_image(still.path, formats=images.readable_formats()))
            annotated = self.task.annotate(image, record, self.scores)
        if annotated is not None:
            is_jpeg = name.suffix.lower() in (".jpg", ".jpeg")
            try:
                with atomic.replacing(self.output / (name if is_jpeg else name.with_suffix(".png"))) as file:
                    annotated.save(file, "JPEG" if is_jpeg else "PNG", quality=92)
                self.summary.copies += 1
            except atomic.WriteError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                self._fail(
                    still.path, InputError(f"{still.path} gets no annotated copy, whose name would be too long.")
                )

    def _video(self, path: Path, name: Path) -> Iterator[tuple[Path, Record]]:
        with ExitStack() as stack:
            writer = None
            for batch in _batches(self._read_video(path), self.batch_size):
                for (frame, _), record in zip(batch, self._predict([sample for _, sample in batch]), strict=True):
                    if self.annotates and writer is None:
                        writer = stack.enter_context(video.writing(self.output / name.with_suffix(".mp4")))
                        self.summary.copies += 1
                    if writer:
                        writer.add(frame, self.task.annotate(frame.image, record, self.scores))
                    yield path, {"file": str(path), "frame": frame.number, "seconds": frame.seconds, **record}

    def _read_video(self, path: Path) -> Iterator[tuple[video.Frame, Any]]:
        with self._reporting(path):
            for frame in video.frames(path):
                with self._reporting(path, f"frame {frame.number} of "):
                    yield frame, self.task.read_image(frame.image, str(path))

    def _predict(self, samples: list[Any]) -> list[Record]:
        with torch.no_grad(), self.placement.autocast():
            records = self.task.predict(to_device(self.task.collate(samples, None), self.placement.device(0)))
        if len(records) != len(samples):
            raise InputError(
                f"The task's predict returned {len(records)} records for {len(samples)} samples. Return one for each."
            )
        return list(to_host(records))

    @contextmanager
    def _reporting(self, path: Path, part: str = "") -> Iterator[None]:
        """Charge an error in the block to the input `path`, or to this `part` of it, and go on after the block."""
        try:
            yield
        except Exception as error:  # a task's own reader may raise anything
            self._fail(path, error, part)

    def _fail(self, path: Path, error: Exception, part: str = "") -> None:
        self._errors.setdefault(path, error)
        if isinstance(error, InputError) and path.name in str(error):
            log.warning("%s", error)
            return
        kind = type(error).__name__
        is_new = not isinstance(error, InputError) and kind not in self._logged  # one traceback of a kind is enough
        self._logged.add(kind)
        log.warning("The task failed on %s%s: %s: %s", part, path, kind, error, exc_info=error if is_new else None)


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while batch := list(itertools.islice(items, size)):
        yield batch
