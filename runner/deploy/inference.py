"""Turn files and images into a task's samples, and those into records. The command and Python both predict so."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from runner.data import images, video
from runner.engine.task import Task, defines
from runner.engine.tensors import to_device, to_host
from runner.engine.trained import Trained
from runner.errors import InputError

Record = dict[str, Any]
Guard = Callable[[Path, str], AbstractContextManager[object]]
"""Gives a context for reading a file, or the part of it that the text names. It may swallow an error."""
BATCH = 8  # unless eval/batch_size says otherwise


class Item(NamedTuple):
    """One thing to predict on: a file, a frame of one, or an image in memory."""

    path: Path | None
    image: Image.Image | None
    """Upright and RGB. None if the task read the file itself."""
    sample: Any
    frame: int | None = None
    """None unless the file holds several."""
    in_video: video.Frame | None = None


@dataclass(frozen=True)
class Inference:
    """A task in eval mode, with how it is run."""

    task: Task
    device: torch.device
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    batch_size: int = BATCH

    def __post_init__(self) -> None:
        if not defines(type(self.task), "predict") or not (self.takes_images or self.reads_files):
            raise InputError(f"{type(self.task).__name__} cannot predict on files. Give it `read(path)` and `predict`.")

    @classmethod
    def of(cls, trained: Trained) -> "Inference":
        """Run the `trained` task on the device, at the precision and in the batches that its config says."""
        placement = trained.placed()
        return cls(trained.task, placement.device(0), placement.autocast, trained.config.eval.batch_size or BATCH)

    @classmethod
    def in_place(cls, task: Task) -> "Inference":
        """Run `task` on the device that it is on."""
        return cls(task, next(itertools.chain(task.parameters(), task.buffers()), torch.empty(0)).device)

    @property
    def takes_images(self) -> bool:
        """Whether the task makes a sample of a decoded image."""
        return defines(type(self.task), "read_image")

    @property
    def reads_files(self) -> bool:
        """Whether the task opens files itself."""
        return defines(type(self.task), "read")

    @property
    def suffixes(self) -> Collection[str] | None:
        """Those of the files to take from a folder, or None for all."""
        return {*images.readable_suffixes(), *video.SUFFIXES} if self.takes_images else None

    def is_video(self, path: Path) -> bool:
        """Whether the file at `path` is read as a video."""
        return self.takes_images and path.suffix.lower() in video.SUFFIXES

    def read(self, path: Path, guard: Guard = lambda path, part: nullcontext()) -> Iterator[Item]:
        """Read the file at `path` inside `guard`: one item, or one for each frame of a video, animation or TIFF."""
        with guard(path, ""):
            if self.is_video(path):
                for shown in video.frames(path):
                    with guard(path, f"frame {shown.number} of "):
                        yield Item(path, shown.image, self.task.read_image(shown.image, str(path)), shown.number, shown)
            elif self.reads_files:
                yield Item(path, None, self.task.read(path))
            else:
                for frame, pixels in images.read_frames(path):
                    with guard(path, ""):
                        if isinstance(pixels, InputError):
                            raise pixels
                        image = Image.fromarray(pixels)
                        yield Item(path, image, self.task.read_image(image, str(path)), frame)

    def records(self, items: Iterable[Item]) -> Iterator[tuple[Item, Record]]:
        """Predict on `items` batch by batch, and yield each with its record, which begins with where it came from."""
        waiting = iter(items)
        while batch := list(itertools.islice(waiting, self.batch_size)):
            for item, found in zip(batch, self._predict([item.sample for item in batch]), strict=True):
                origin: Record = {"file": item.path and str(item.path)}
                origin |= {} if item.frame is None else {"frame": item.frame}
                origin |= {"seconds": item.in_video.seconds} if item.in_video else {}
                yield item, origin | found

    def _predict(self, samples: list[Any]) -> list[Record]:
        with torch.no_grad(), self.autocast():
            records = self.task.predict(to_device(self.task.collate(samples, None), self.device))
        if len(records) != len(samples):
            raise InputError(
                f"The task's predict returned {len(records)} records for {len(samples)} samples. Return one for each."
            )
        return list(to_host(records))
