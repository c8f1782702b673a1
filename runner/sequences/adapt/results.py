"""What is made of a finished adapting run: its scores against ground truth, its plots, tracks and video."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import charts
from runner.data.formats.mot.rows import Row, by_frame
from runner.data.formats.mot.sequences import as_box, class_names
from runner.data.labels import Box
from runner.deploy.evaluate import copy_to_mlflow
from runner.deploy.inference import Inference
from runner.engine.checkpoint.format import scored_weights
from runner.engine.job import grant_caches
from runner.engine.trained import rebuild, weights_path
from runner.errors import InputError
from runner.launch.parent import open_source
from runner.launch.request import Request
from runner.sequences import drawing
from runner.sequences.adapt import plots
from runner.sequences.adapt.loop import DETECTIONS, LABELS, keep_recent_features
from runner.sequences.adapt.requests import Stream
from runner.sequences.adapt.teachers import unnamed_class
from runner.sequences.detecting import as_record, detect
from runner.sequences.track import WEAKEST, write_tracks
from runner.sequences.tracking import Tracking
from runner.store.metrics import append_evaluation
from runner.system import atomic
from runner.system.heartbeat import counted
from runner.vision.metrics.boxes import coco_scores

log = logging.getLogger(__name__)

WINDOWS = 20  # of the plot of accuracy over time
Truth = Mapping[int, Sequence[Box]]


def read_truth(file: Path, stream: Stream, class_name: str | None) -> Truth:
    """The objects of each frame of `stream` in the ground truth `file`. `class_name` is `adapt/class_name`."""
    classes = stream.info["classes"]
    names = class_names(file) or [unnamed_class(classes, class_name, file)]
    rows = dict(by_frame(file))
    if max(rows, default=0) > stream.footage.last:
        raise InputError(
            f"{file} has frame {max(rows)}, and the stream has {stream.footage.last}. Is it of this stream?"
        )
    if max(rows, default=0) < 0.8 * stream.footage.last:
        log.warning("%s ends at frame %d, so all later frames are scored as empty.", file, max(rows, default=0))
    own = names if class_names(file) else ()
    boxes = {frame: [box for row in some if (box := as_box(row, own, file))] for frame, some in rows.items()}
    truth = {frame: [box if own else box._replace(name=names[0]) for box in some] for frame, some in boxes.items()}
    if not any(box.name in classes and not box.crowd for some in truth.values() for box in some):
        raise InputError(f"{file} has no object of the student's classes, so there is nothing to score.")
    return {frame: [box for box in some if box.name in classes] for frame, some in truth.items()}


@dataclass(frozen=True)
class Results:
    """The results of the finished run of `request`, on its `stream`."""

    request: Request
    stream: Stream

    @property
    def folder(self) -> Path:
        """Where they are kept, among the run's artifacts."""
        return self.request.directory.artifacts / plots.FOLDER

    def curve(self, name: str) -> dict[int, float]:
        """The metric of this `name` by frame."""
        return plots.curve(self.request.directory, name)

    def scores(self, truth: Truth) -> dict[str, dict[str, float]]:
        """Score the adapted student, the frozen one and the teacher against `truth`, and plot that over time."""
        directory, footage = self.request.directory, self.stream.footage
        found = {
            "adapted": dict(by_frame(directory.path / DETECTIONS)),
            "frozen": self._kept("frozen", lambda: detect(self._frozen(), footage)),
            "teacher": self.stream.teacher.listed
            or self._kept("teacher", lambda: ((frame.number, self.stream.teacher.label(frame)) for frame in footage)),
        }
        classes, numbers = self.stream.info["classes"], list(footage.files or range(1, footage.last + 1))
        records = {
            name: [as_record(n, footage.first.image.size, rows.get(n, ()), truth.get(n, ()), classes) for n in numbers]
            for name, rows in found.items()
        }
        scores = {name: coco_scores(some, classes) for name, some in records.items()}
        atomic.write_json(self.folder / "scores.json", scores)
        logged = {f"truth/{name}/{key}": own[key] for name, own in scores.items() for key in ("map", "map50")}
        append_evaluation(directory.metrics_file, footage.last, logged)
        self._plot_accuracy(records, classes)
        return scores

    def write(self, tracks: Path | None, video: Path | None) -> dict[str, Path | None]:
        """Write the student's `tracks` and the annotated `video`, if they are wanted. Returns where all results are."""
        directory, footage = self.request.directory, self.stream.footage
        detections, sure = directory.path / DETECTIONS, self.request.config.values["adapt"]["student_threshold"]
        if tracks:
            named = [] if len(self.stream.teacher.classes) == 1 else self.stream.info["classes"]
            frames = (
                (frame, [row if named else row._replace(label=None) for row in rows if row.score >= WEAKEST * sure])
                for frame, rows in by_frame(detections)
            )
            write_tracks(tracks, frames, Tracking(footage.rate, sure), named)
        if video:
            taught = set(self.curve("adapt/updates"))
            drawing.write_pair(video, footage, detections, directory.path / LABELS, taught, sure)
        copy_to_mlflow(directory)
        return {"detections": detections, "plots": self.folder, "tracks": tracks, "video": video}

    def _plot_accuracy(self, records: Mapping[str, list[dict[str, Any]]], classes: Sequence[str]) -> None:
        figure = charts.new_figure(9, 3.5)
        axes = figure.subplots()
        for name, some in records.items():
            size = max(len(some) // WINDOWS, 1)
            windows = [some[start : start + size] for start in range(0, len(some), size)]
            windows = [window for window in windows if any(record["truth"]["boxes"] for record in window)]
            scores = [coco_scores(window, classes)["map50"] for window in windows]
            axes.plot([window[len(window) // 2]["image_id"] for window in windows], scores, ".-", label=name)
        axes.set(xlabel="frame", ylabel="map50", ylim=(0, 1.02))
        axes.legend()
        atomic.write_image(self.folder / "accuracy.png", charts.render(figure))

    def _kept(self, name: str, frames: Callable[[], Iterable[tuple[int, list[Row]]]]) -> dict[int, list[Row]]:
        """The rows of a model on all frames. They follow from the run's id, so they are computed once."""
        if not (path := self.request.directory.path / f"{name}.txt").exists():
            log.info("Running the %s model on every frame, to score it.", name)
            found = counted(frames(), f"The {name} model", "frames", len(self.stream.footage.files) or None)
            with atomic.replacing(path) as file:
                file.writelines(row.line().encode() for _, rows in found for row in rows)
        return dict(by_frame(path))

    def _frozen(self) -> Inference:
        """The student's first weights, under this run's settings."""
        directory = self.request.directory
        trained = rebuild(weights_path(directory, "last"), directory, {})
        source = open_source(self.request, directory.read())
        assert source and source.own
        trained.task.load_state_dict(scored_weights(source.own))
        grant_caches(trained.task, self.request.config)  # a folder of features has every frame's already
        keep_recent_features(trained.task.requires_grad_(False), 1)
        return Inference.of(trained)
