"""The loop of an adapting run. Its step is the number of the last frame that is done."""

import logging
import math
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from torch import nn

from runner.config.adapt import AdaptSection
from runner.data.formats.mot.rows import Row
from runner.data.formats.mot.sequences import write_names
from runner.data.video import Frame
from runner.deploy.inference import Inference
from runner.engine import seeding
from runner.engine.checkpoint.checkpointer import Checkpointer
from runner.engine.checkpoint.format import load_checkpoint
from runner.engine.devices import kernel_choice
from runner.engine.distributed.group import SINGLE_PROCESS
from runner.engine.job import Job, TaskAndData
from runner.engine.loading.loader import MicroBatch, on_one_thread
from runner.engine.step import NonFiniteError, TrainStep
from runner.engine.task import Task
from runner.engine.timeline import Trigger
from runner.errors import RunFailedError
from runner.sequences.adapt.memory import Memory
from runner.sequences.adapt.plots import plot_updates
from runner.sequences.adapt.teachers import Teacher
from runner.sequences.detecting import as_detector, as_record, detect
from runner.sequences.footage import Footage
from runner.system import atomic
from runner.system.memory import freed_memory_kept
from runner.system.signals import StopRequest
from runner.vision.backbone_task import BackboneTask
from runner.vision.metrics.box_matching import match
from runner.vision.metrics.operating_points import at_thresholds

log = logging.getLogger(__name__)

DETECTIONS, LABELS = "detections.txt", "teacher_labels.txt"
"""The student's rows of every frame, and the teacher's of those that it was asked for, in the run's directory."""
WARM_UP = 8  # updates over which the learning rate rises, since a new optimizer's first steps are its roughest
REPORT_SECONDS = 10.0


class AdaptingLoop:
    """Predicts each frame of `footage`, and learns from the `teacher` on some, for the `job` whose task is `built`."""

    def __init__(self, job: Job, built: TaskAndData, footage: Footage, teacher: Teacher) -> None:
        assert job.checkpoint  # the launch has written the student's weights as that of step 0
        self.job, self.footage, self.teacher, self.config = job, footage, teacher, built.config
        self.settings = AdaptSection.model_validate(dict(built.config.named["adapt"]))
        self.student, self.timeline = as_detector(built.task, "The student"), built.timeline
        self.state = state = load_checkpoint(job.checkpoint, verify=False)
        self.student.load_state_dict(state["model"])
        keep_recent_features(self.student, self.settings.memory)
        self.train_step = TrainStep(self.student, built.resolved, self.timeline, job.placement, SINGLE_PROCESS)
        self.train_step.load_state_dict(state)
        self.train_step.lr_factor = lambda step: min((step + 1) / WARM_UP, 1.0)
        self.inference = Inference(self.student, self.train_step.device, job.placement.autocast, 1)
        self.memory = Memory(self.student, self.settings.memory)
        own = state.get("adapt", {"stride": self.settings.min_stride, "due": 0, "updates": 0, "rows": {}, "sizes": {}})
        self.step = self.saved_step = int(state["step"])
        self.stride, self.due, self.updates = own["stride"], own["due"], own["updates"]
        self._remembered, self._sizes = own["rows"], own["sizes"]
        self._files: dict[str, IO[bytes]] = {}

    def run(self, stop: StopRequest) -> int:
        """Go through the frames that are left, until they end or the run pauses. Returns the signal of `stop`, or 0."""
        job, until, began = self.job, self.job.until, time.monotonic()
        last = self.timeline.steps(until) if until and until.unit != "second" else math.inf
        seconds = until.amount if until and until.unit == "second" else math.inf
        saves, reported = Trigger(self.config.save.every, self.timeline, at_the_end=False), began
        checkpointer = Checkpointer(
            job.directory, job.record, self.config, job.info, self.student, self.state, job.trained_on
        )
        with (
            ExitStack() as stack,
            closing(checkpointer),
            freed_memory_kept(),
            kernel_choice(self.config.system.deterministic),
        ):
            for name in (DETECTIONS, LABELS):
                self._files[name] = stack.enter_context(_cut_to(job.directory.path / name, self._sizes.get(name, 0)))
            for frame in self.footage.frames(
                self._remembered.keys() | set(range(self.step + 1, self.footage.last + 1))
            ):
                if frame.number in self._remembered:
                    self.memory.add(frame, [Row(*row) for row in self._remembered.pop(frame.number)])
                    continue
                if stop.number or self.step >= last or time.monotonic() - began >= seconds:
                    break
                self._take(frame, checkpointer)
                if saves.is_due(self.step, time.monotonic() - began):
                    self._save(checkpointer)
                if time.monotonic() > reported + REPORT_SECONDS:
                    reported = time.monotonic()
                    log.info(
                        "frame %d/%d  stride %d  %d updates", self.step, self.footage.last, self.stride, self.updates
                    )
            self._save(checkpointer)
            if self.step >= self.footage.last:
                self._conclude()
            checkpointer.finish(self.step, self.step >= self.footage.last)
        return stop.number

    def _conclude(self) -> None:
        plot_updates(self.job.directory)
        write_names(self.job.directory.path / DETECTIONS, self.student.classes)
        if not self._files[LABELS].tell():
            log.warning(
                "No box of the teacher's reached adapt/teacher_threshold, so the student learnt to see nothing."
            )

    def _take(self, frame: Frame, checkpointer: Checkpointer) -> None:
        self.student.progress = self.timeline.progress(frame.number - 1)
        began = time.perf_counter()
        rows, metrics = self._predict(frame), dict[str, float]()
        times = {"predict": time.perf_counter() - began}
        if frame.number >= self.due:
            began = time.perf_counter()
            labels = [row for row in self.teacher.label(frame) if row.score >= self.settings.teacher_threshold]
            times["teacher"] = time.perf_counter() - began
            self._files[LABELS].write("".join(row.line() for row in labels).encode())
            rows, metrics = self._learn(frame, rows, labels)
            times["update"] = time.perf_counter() - began - times["teacher"]
        self._files[DETECTIONS].write("".join(row.line() for row in rows).encode())
        self.step, metrics = (
            frame.number,
            metrics
            | {"stride": self.stride, "detections": sum(r.score >= self.settings.student_threshold for r in rows)},
        )
        checkpointer.confirm(self.step, "adapt", metrics)
        named = {f"adapt/{name}": value for name, value in metrics.items()} | {f"time/{k}": v for k, v in times.items()}
        checkpointer.metrics_log.append(self.step, named)

    def _learn(self, frame: Frame, rows: list[Row], labels: list[Row]) -> tuple[list[Row], dict[str, float]]:
        """Update until the student, which gave `rows`, agrees with the `labels`. Returns its rows then, and metrics."""
        settings, metrics = self.settings, dict[str, float]()
        self.memory.add(frame, labels)
        before = agreement = self._agreement(frame, rows)
        count = 0
        while count < settings.max_updates and (count < settings.min_updates or agreement < settings.threshold):
            metrics["loss"], count = self._update(frame), count + 1
            if count >= min(settings.min_updates, settings.max_updates):
                agreement = self._agreement(frame, rows := self._predict(frame))
        stride = 2 * self.stride if agreement >= settings.threshold else self.stride // 2
        self.stride = min(max(stride, settings.min_stride), settings.max_stride)
        self.due = frame.number + self.stride
        return rows, metrics | {"agreement_before": before, "agreement": agreement, "updates": count}

    def _update(self, frame: Frame) -> float:
        seeding.seed_host(self.config.train.seed, "adapt", self.updates)
        batch = on_one_thread(
            lambda: self.student.collate(self.memory.samples(self.config.train.batch_size), self.updates)
        )
        self.train_step.train_mode()
        for module in self.student.modules():  # a few frames of one scene make poor statistics
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
                module.eval()
        try:
            loss = self.train_step([MicroBatch(batch, [], 1.0)], self.updates)["loss"]
        except NonFiniteError as error:
            raise RunFailedError(f"Training diverged in frame {frame.number}: {error}. Lower optim/lr.") from None
        self.updates += 1
        return loss

    def _predict(self, frame: Frame) -> list[Row]:
        self.student.eval()
        seeding.seed_all(self.config.train.seed, "frame", frame.number, device=self.train_step.device)
        ((_, rows),) = detect(self.inference, [frame])
        return rows

    def _agreement(self, frame: Frame, rows: list[Row]) -> float:
        """The F1 of the student's sure detections against the teacher's labels. It is 1 if neither has any."""
        classes, boxes, sure = (
            self.student.classes,
            self.memory.boxes(frame.number),
            [r for r in rows if r.score >= self.settings.student_threshold],
        )
        matches = match([as_record(frame.number, frame.image.size, sure, boxes, classes)], classes)
        return at_thresholds(matches, [self.settings.student_threshold] * len(classes))["f1"] if sure or boxes else 1.0

    def _save(self, checkpointer: Checkpointer) -> None:
        if self.saved_step == self.step:
            return
        for file in self._files.values():
            file.flush()
            atomic.flush_to_disk(file.fileno())
        own = {"stride": self.stride, "due": self.due, "updates": self.updates, "rows": self.memory.state()}
        own["sizes"] = {name: file.tell() for name, file in self._files.items()}
        checkpointer.save(self.step, self.train_step.state_dict() | {"adapt": own}, None)
        self.saved_step = self.step


def keep_recent_features(student: Task, frames: int) -> None:
    """Let a frozen backbone of the `student` cache the features of the latest `frames`, and switch it to eval mode."""
    if isinstance(student, BackboneTask):  # with room for those that have just been forgotten
        student._recent_inputs = 2 * frames * student.augment.views
    student.eval()


def _cut_to(path: Path, size: int) -> IO[bytes]:
    """Open the file at `path` to go on after its first `size` bytes, which a checkpoint has vouched for."""
    if size and (not path.exists() or path.stat().st_size < size):
        raise RunFailedError(f"{path} is gone or cut short, so the run cannot go on. Start it over with --delete.")
    file = path.open("ab")
    file.truncate(size)
    file.seek(size)
    return file
