"""A model's records of one split, wherever they came from: a run, a checkpoint or another tool's file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from runner.analysis.weighted.tally import WeightedScores
from runner.data.images import Pixels
from runner.data.section import DetectionData
from runner.errors import InputError, suggest
from runner.store.directory import RunDirectory

Record = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    """The `records` of a `split`, with their `scores`, and the function that gave those."""

    name: str
    """What the user calls the model."""
    split: str
    records: list[Record]
    scores: Mapping[str, float]
    score: Callable[[list[Record]], Mapping[str, float]]
    metric: str
    """The score that matters by default."""
    lower_is_better: Sequence[str] = ()
    kind: Literal["boxes", "classes", "other"] = "other"
    """`boxes` and `classes` have the records of a detector and of `classify`."""
    has_own_score: bool = False
    """Whether `score` may give COCO's names another meaning."""
    classes: Sequence[str] = ()
    pixels: Callable[[str], Pixels] | None = None
    """Decodes a record's `image`."""
    samples: Mapping[str, object] = field(default_factory=dict)
    """For the kind `other`, digests that tell whether two splits have the same samples."""
    seen: int | None = None
    """How many of the samples the weights were trained on, if that is known."""
    threshold: float | None = None
    """The one that was chosen on `val`."""
    run: RunDirectory | None = None
    step: int | None = None
    is_as_recorded: bool = False
    """Whether the settings, the data and the code are those of the `run`."""
    data: DetectionData | None = None
    """A detector's data, against which another tool's results can be scored."""
    of_heads: Mapping[str, Callable[[list[Record]], Mapping[str, float]]] = field(default_factory=dict)
    """For each score of a further head, that head's own function, which is quicker than `score`."""
    weighted: Mapping[str, WeightedScores] = field(default_factory=dict)
    """For each score of a built-in head, what resamples it without matching again, which is quicker still."""

    def value(self, metric: str) -> float:
        """The score called `metric`. Raises `InputError` if there is none."""
        if metric not in self.scores:
            raise InputError(f"{self.name} has no score {metric}. {suggest(metric, self.scores)}")
        return self.scores[metric]

    def about(self) -> dict[str, Any]:
        """Where the records came from, for JSON."""
        return {"name": self.name, "id": self.run and self.run.read().id, "step": self.step, "seen": self.seen}
