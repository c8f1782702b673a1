"""The splits of a `data` section, with their boxes numbered by a model's classes."""

import functools
import logging

import numpy as np

from runner import InputError
from runner.data.labels import Labels
from runner.data.reporting import report
from runner.data.section import DetectionData
from runner.data.sources import Source, open_source
from runner.errors import abridge, suggest

log = logging.getLogger(__name__)


def find_classes(data: DetectionData) -> list[str]:
    source, names = _opened(data), []
    found: set[str] = set()
    for split in ("train", "val"):
        labels = source.labels(split)
        if labels is None:
            raise InputError(f"data/root {data.root} has no {split} split. {source.remedy(split)}")
        if not labels.classes:
            why = f" ({abridge(labels.problems, 2)})" if labels.problems else ""
            raise InputError(f"The {split} split of {data.root} has no objects{why}. Add labelled images to it.")
        found.update(labels.classes)
        names.append(labels.names)
    if len(shared := np.intersect1d(names[0], names[1])):
        _warn_once(f"{len(shared)} images of {data.root} are in both train and val, which makes scores too high")
    for name in data.classes:
        if name not in found:
            raise InputError(f"data/classes names {name}, which is not in {data.root}. {suggest(name, found)}")
    return list(data.classes or sorted(found))


class Splits:
    """Touches the data only when a split is asked for."""

    def __init__(self, data: DetectionData, classes: list[str]) -> None:
        self.data, self.classes = data, classes
        self._splits: dict[str, Labels | None] = {}

    @functools.cached_property
    def source(self) -> Source:
        return _opened(self.data)

    def labels(self, split: str) -> Labels | None:
        if split not in self._splits:
            labels = self.source.labels(split)
            self._splits[split] = None if labels is None else self._in_own_classes(labels, split)
        return self._splits[split]

    def _in_own_classes(self, labels: Labels, split: str) -> Labels:
        where, problems = f"The {split} split of {self.data.root}", labels.problems
        unknown = [name for name in labels.classes if name not in self.classes]
        if unknown and len(unknown) == len(labels.classes):
            raise InputError(
                f"{where} has only {abridge(unknown)}, and the model detects {abridge(self.classes)}. "
                "Use data of those classes, or finetune with --ignore 'head.*'."
            )
        if unknown and not self.data.classes:
            problems = (f"left out the boxes of {abridge(unknown)}, which the model does not detect", *problems)
        if problems:
            report(where, problems, "`runner data` lists")
        return labels.select(self.data.classes or self.classes).select(self.classes)


def _opened(data: DetectionData) -> Source:
    source = open_source(data)
    for note in source.notes:
        _warn_once(f"{data.root}: {note}")
    return source


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
