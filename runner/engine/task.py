"""The contract between the runner and what it trains."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic.fields import FieldInfo
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate


def elementwise_errors(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Tensor:
    """Absolute for small values, and relative for large ones."""
    pairs = [(a.double(), b.double()) for a, b in zip(expected, actual, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return torch.tensor([torch.inf])
    return torch.cat([((a - b).abs() / a.abs().clamp(min=1)).flatten() for a, b in pairs])


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    """Takes the inputs in order, and returns a tensor or a tuple of them."""
    example: Mapping[str, Tensor]
    """By name, the inputs to trace with. Their shapes are fixed in the file."""
    outputs: Sequence[str]
    from_batch: Callable[..., Sequence[Tensor]] | None = None
    """Gives the inputs for a batch of one validation sample, so that the file is also checked on real data."""
    errors: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor] = elementwise_errors
    """How far each of onnxruntime's results is from torch's."""
    varying: Mapping[str, str] = field(default_factory=dict)
    """For each input or output whose first dimension varies, that dimension's name."""


if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Progress:
    """How much of the run is done. During the first step all three are 0."""

    step: int = 0
    epoch: int = 0
    fraction: float = 0.0


class Task(nn.Module):
    """A model with its data, losses and scores. The constructor's signature is the schema of its config."""

    metric: ClassVar[str] = "loss"
    """The default of `eval/metric`: a key of what `score` returns, or `loss` for the validation loss."""
    mode: ClassVar[str] = "max"
    """The default of `eval/mode`. `loss` and the scores in `lower_is_better` are minimised whatever this says."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    loss_weights: ClassVar[Mapping[str, float | str]] = {}
    """The defaults of `[loss]`; other terms weigh 1. A task that lists its terms here must list them all."""
    channels_last: ClassVar[bool] = False
    """Whether convolutions may give maps with the channels innermost, which is quicker on a GPU and breaks `.view`."""

    progress = Progress()
    cache_bytes = 0
    """The memory that this process's data sets may fill with decoded samples. It is set before `dataset` is called."""
    _built_in_eval_mode: tuple[str, ...] = ()  # the parts that the constructor left so
    _logged: dict[str, Any] | None = None  # a dict only while the runner calls `forward`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let a task that is built by hand receive the values of its `added(...)` defaults."""
        super().__init_subclass__(**kwargs)
        construct = cls.__dict__.get("__init__")
        if construct is None:
            return
        signature = inspect.signature(construct)
        declared = {key: p.default for key, p in signature.parameters.items() if isinstance(p.default, FieldInfo)}
        if not declared:
            return

        @functools.wraps(construct)
        def with_defaults(*args: Any, **given: Any) -> None:
            bound = signature.bind_partial(*args, **given).arguments
            rest = {key: f.get_default(call_default_factory=True) for key, f in declared.items() if key not in bound}
            construct(*args, **given, **rest)

        cls.__init__ = with_defaults  # type: ignore[method-assign]

    def dataset(self, split: str) -> Dataset[Any] | None:
        """The map-style data set of `train`, `val` or `test`, or None where there is no such split."""
        raise NotImplementedError

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Named loss terms, each a mean over the batch."""
        raise NotImplementedError

    def predict(self, batch: Any) -> list[dict[str, Any]]:
        """One record for each sample of the batch."""
        raise NotImplementedError

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """The scores of a whole split, from its records: each sample once, in the data set's order."""
        raise NotImplementedError

    @classmethod
    def describe(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What the constructor needs from the data. It may name any of the constructor's arguments.

        It is computed once for a run, checkpointed, and passed to the constructor as `info`.
        """
        return {}

    def load_pretrained(self) -> None:
        """Fetch starting weights. Only a run that starts from no other weights calls this."""

    def collate(self, samples: list[Any], step: int | None) -> Any:
        """Make a batch, possibly in a loader worker. `step` is None outside training."""
        return default_collate(samples)

    def fingerprint(self, split: str) -> str | None:
        """Text that changes whenever the split's samples or labels do."""
        return None

    def draw(self, batch: Any) -> "dict[str, Image]":
        """Named pictures of the model's work on a validation batch."""
        return {}

    def draw_scores(self, records: list[dict[str, Any]]) -> "dict[str, Image]":
        """Named pictures of a whole split, such as a confusion matrix."""
        return {}

    def results(self, records: list[dict[str, Any]], split: str) -> Any:
        """What `runner eval --predictions` writes as JSON."""
        return records

    def read(self, path: Path) -> Any:
        """One unlabelled sample, for `runner predict`."""
        from PIL import Image, ImageOps

        with Image.open(path) as image:
            return self.read_image(ImageOps.exif_transpose(image).convert("RGB"), str(path))

    def read_image(self, image: "Image", name: str) -> Any:
        """The sample of an upright RGB image. With this in place of `read`, the runner opens images and videos."""
        raise NotImplementedError

    def annotate(self, image: "Image", record: dict[str, Any], scores: Mapping[str, float]) -> "Image":
        """A copy of an image with its prediction drawn on it. `scores` are the weights' validation scores, if known."""
        raise NotImplementedError

    def evaluation_dataset(self, split: str) -> Dataset[Any] | None:
        """The split without augmentation, for `runner eval`."""
        return self.dataset(split)

    def embedding_dataset(self, split: str) -> Dataset[Any] | None:
        """The samples whose features `runner extract` writes."""
        return self.evaluation_dataset(split)

    def sample_names(self, split: str) -> Sequence[str] | None:
        """The names of those samples, in order. Without them they are numbered."""
        return None

    def embed(self, batch: Any) -> Tensor:
        """Features, with a row for each sample."""
        raise NotImplementedError

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """Weights by name, for `[optim.NAME]` to give settings of their own."""
        return {}

    def graph(self) -> Graph | None:
        """What `runner export` writes as ONNX."""
        return None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """What `system/compile` does: compile each part that has weights, in place, so that no weight is renamed.

        `forward` itself stays as it is, because it sees the step and labels of every length.
        """
        parts = list(self.children())
        for part in parts:
            if type(part).forward is nn.Module.forward:  # a list or a dict of parts
                parts += part.children()
            elif any(True for _ in part.parameters()):
                part.compile(*args, **kwargs)

    def log(self, name: str, value: float | Tensor) -> None:
        """Record a training figure that is no loss, as `train/<name>`. Call it from `forward`."""
        if self._logged is not None:
            self._logged[name] = value.detach().clone() if isinstance(value, Tensor) else value  # it is read later


def score_mode(task: type[Task], score: str) -> str:
    return "min" if score == "loss" or score in task.lower_is_better else task.mode


def defines(task: type[Task], method: str) -> bool:
    """Whether the task has its own version of an optional part."""
    return inspect.getattr_static(task, method) is not inspect.getattr_static(Task, method)
