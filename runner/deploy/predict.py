"""Run a trained task over files, and write its records and annotated copies."""

import errno
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from PIL import Image

from runner.data import images, video
from runner.deploy import thresholds
from runner.deploy.inference import Inference, Item, Record
from runner.deploy.inputs import Inputs, gather
from runner.deploy.overrides import measured_scores, refuse_unused
from runner.engine.serialization import as_json
from runner.engine.task import defines
from runner.engine.trained import Trained
from runner.errors import InputError
from runner.system import atomic
from runner.system.heartbeat import Heartbeat

log = logging.getLogger(__name__)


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


class LabelWriter(Protocol):
    """Makes a labelled data set of the images and their records."""

    def writing(self, files: Mapping[Path, Path]) -> AbstractContextManager[None]:
        """A context in which these `files`, each with its name from `Inputs`, are added. Its end completes the set."""

    def add(self, path: Path, frame: int | None, image: Image.Image, record: Record) -> str:
        """Add the `image` that is this `frame` of the file at `path`, with its `record`. Returns its copy's name."""


class Predictor:
    """Predicts on files with the `trained` task, into the folder `output`. With `annotate`, it draws on copies of them
    too.
    """

    def __init__(self, trained: Trained, output: Path, annotate: bool) -> None:
        refuse_unused(trained, "predict", ("predict", "annotate") if annotate else ("predict",))
        self.task, self.output, self.summary = trained.task, output, Summary(output / "predictions.json")
        self.inference = Inference.of(trained)
        self._errors: dict[Path, Exception] = {}  # the first of each input
        self._logged: set[str] = set()
        self.annotates = annotate and defines(type(self.task), "annotate")
        self.scores = measured_scores(trained)
        if ((chosen := trained.settings.get("model/threshold")) and not chosen.removes) or thresholds.apply_stored(
            trained
        ):
            self.scores["threshold"] = 0.0  # the records hold only what passes the user's, so all of it is drawn

    def run(self, given: Sequence[Path], labels: LabelWriter | None = None) -> Summary:
        """Predict on the `given` files and folders, and pass the results on to `labels`, if there is such a writer.

        What cannot be read is reported and skipped, and costs no other result.
        """
        inputs = gather(given, self.inference.suffixes, self.output)
        if inputs.files and all(map(self.inference.is_video, inputs.files)):
            video.library()  # among photos, a video that cannot be read is skipped like any other file
        for path, message in inputs.unreadable.items():
            self._fail(path, InputError(message))
        predicted: set[Path] = set()
        heartbeat = Heartbeat("Predicting", "done")  # a file may hold any number of frames
        with ExitStack() as stack:
            stack.enter_context(labels.writing(inputs.files) if labels else nullcontext())
            inputs.report_ignored()
            file = stack.enter_context(atomic.replacing(self.summary.file))  # written as it comes: a video may be long
            file.write(b"[")
            for path, record in self._labelled(inputs, labels) if labels else self._annotated(inputs):
                file.write(f"{',' if self.summary.records else ''}\n{json.dumps(as_json(record))}".encode())
                self.summary.records += 1
                predicted.add(path)
                heartbeat.add()
            file.write(b"\n]\n")
            if not self.summary.records:  # earlier results are worth more than an empty list
                raise next(iter(self._errors.values()))
        self.summary.ignored = len(inputs.ignored)
        for path in self._errors:
            (self.summary.incomplete if path in predicted else self.summary.unreadable).append(str(path))
        return self.summary

    def _labelled(self, inputs: Inputs, labels: LabelWriter) -> Iterator[tuple[Path, Record]]:
        for item, record in self._records(inputs.files):
            assert item.path
            image = None
            with self._reporting(item.path):
                image = item.image or _open(item.path)
            copy = {"copy": labels.add(item.path, item.frame, image, as_json(record))} if image else {}
            yield item.path, record | copy

    def _annotated(self, inputs: Inputs) -> Iterator[tuple[Path, Record]]:
        videos = {path: name for path, name in inputs.files.items() if self.inference.is_video(path)}
        yield from self._stills([path for path in inputs.files if path not in videos], inputs)
        for path, name in videos.items():
            yield from self._video(path, name)

    def _stills(self, paths: Iterable[Path], inputs: Inputs) -> Iterator[tuple[Path, Record]]:
        for item, record in self._records(paths):
            assert item.path
            if self.annotates:
                name = inputs.files[item.path]
                if item.frame:
                    name = inputs.unused_name(name.with_stem(f"{name.stem}-frame-{item.frame}"))
                self._write_copy(item.path, item.image, record, name)
            yield item.path, record

    def _records(self, paths: Iterable[Path]) -> Iterator[tuple[Item, Record]]:
        return self.inference.records(item for path in paths for item in self.inference.read(path, self._reporting))

    def _write_copy(self, path: Path, image: Image.Image | None, record: Record, name: Path) -> None:
        annotated = None
        with self._reporting(path):
            annotated = self.task.annotate(image or _open(path), record, self.scores)
        if annotated is not None:
            is_jpeg = name.suffix.lower() in atomic.JPEG_SUFFIXES
            try:
                atomic.write_image(self.output / (name if is_jpeg else name.with_suffix(".png")), annotated, quality=92)
                self.summary.copies += 1
            except atomic.WriteError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                self._fail(path, InputError(f"{path} gets no annotated copy, whose name would be too long."))

    def _video(self, path: Path, name: Path) -> Iterator[tuple[Path, Record]]:
        with ExitStack() as stack:
            writer = None
            for item, record in self._records([path]):
                assert item.in_video
                if self.annotates and writer is None:
                    writer = stack.enter_context(video.writing(self.output / name.with_suffix(".mp4")))
                    self.summary.copies += 1
                if writer:
                    writer.add(item.in_video, self.task.annotate(item.in_video.image, record, self.scores))
                yield path, record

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


def _open(path: Path) -> Image.Image:
    """The image of a file that the task has read itself."""
    return Image.fromarray(images.read_image(path, formats=images.readable_formats()))
