"""The contract between the runner and what it trains."""

import functools
import inspect
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from pydantic.fields import FieldInfo
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from runner.engine.graph import Graph as Graph

if TYPE_CHECKING:
    from PIL.Image import Image

Scores = dict[str, float]
"""What an evaluation gives: a number for each name, such as `map` or `accuracy`."""
Datasets = Dataset[Any] | Mapping[str, Dataset[Any]]
"""What a split is: one data set, or several by name."""
Use = Literal["start", "train", "loss", "data", "eval", "predict", "annotate", "extract"]
"""Something that is done with a task. `Task.configure_uses` explains each."""


@dataclass(frozen=True)
class Update:
    """One of several parameter updates in each training step. `Task.configure_updates` returns them."""

    name: str
    """What `forward` gets as its argument `update`."""
    groups: Sequence[str] = ()
    """The groups that it changes: those of `parameter_groups`, or of an `[optim.NAME]`. By default, all parameters."""
    every: int = 1
    """It is made in every step whose number, from 1, divides by this."""


@dataclass(frozen=True)
class Progress:
    """How much of the run is done. During the first step all three fields are 0."""

    step: int = 0
    """The number of finished optimizer steps."""
    epoch: int = 0
    """The number of finished epochs."""
    fraction: float = 0.0
    """The finished share of all steps, from 0 to 1."""


class Task(nn.Module):
    """A model with its data, losses and scores. Subclass it, and name the class in `task/name`.

    A task needs `dataset` and `forward`. With `predict` and `score` it is judged by scores of its own instead of the
    validation loss. The other methods are optional. The constructor's signature is the schema of the task's config: a
    plain argument is a key of `[task]`, and one annotated with a `Section` subclass is a section of that name.
    """

    metric: ClassVar[str] = "loss"
    """The default of `eval/metric`: a key of what `score` returns, or `loss` for the validation loss."""
    mode: ClassVar[str] = "max"
    """The default of `eval/mode`: `max` or `min`. The loss and the scores in `lower_is_better` are minimised whatever
    this says.
    """
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The names of the scores that should fall, such as an error rate."""
    loss_weights: ClassVar[Mapping[str, float | str]] = {}
    """The defaults of `[loss]`, by term. Without it each term weighs 1. A task that lists terms here must list them
    all.
    """
    channels_last: ClassVar[bool] = False
    """Whether convolutions may use the channels-last memory format. It is quicker on a GPU, but breaks `.view`."""

    progress = Progress()
    """The `step`, `epoch` and `fraction` done so far. Read it in `forward`; loader workers do not see it change."""
    cache_bytes = 0
    """The memory, in bytes, that this process's data sets may fill with decoded samples. It is set before `dataset` is
    called.
    """
    feature_cache_folder: Path | None = None
    """The folder that `system/feature_cache` names, for features that outlive the process. It is set likewise."""
    _frozen_layers: frozenset[str] = frozenset()  # the names of the parameters in `train/freeze_layers`
    _holds_imported_code = False  # whether a section names a user's code, as `augment/transform` does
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

    def dataset(self, split: str) -> Datasets | None:
        """Return the data set of `split` (`train`, `val` or `test`), or None if there is no such split.

        That of `train` may be an `IterableDataset`. A dict gives several map-style sets by name. In training, a batch
        is then a dict with a batch of each. In an evaluation, each is scored apart.
        """
        raise NotImplementedError

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the named loss terms of `batch`, each a scalar tensor that is a mean over the batch.

        The batch is on the task's device already. The runner weighs the terms as `[loss]` says, and minimises their
        sum. A task with `configure_updates` also takes the argument `update`, the name of the one that is being made.
        """
        raise NotImplementedError

    def predict(self, batch: Any) -> list[dict[str, Any]]:
        """Return one record, a dict, for each sample of `batch`. It runs in eval mode and without gradients."""
        raise NotImplementedError

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Return the named scores of a whole split. `records` come from `predict`: each sample once, in the data set's
        order.
        """
        raise NotImplementedError

    @classmethod
    def describe(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return what the constructor needs to know of the data, such as the class names or anchors.

        It may take any of the constructor's arguments, by name. The result is computed once for a run, saved in its
        checkpoints, and passed to the constructor as `info`. A trained model can thus be rebuilt without its data.
        """
        return {}

    @classmethod
    def configure_defaults(cls, sections: Mapping[str, Any]) -> Mapping[str, float | str]:
        """Return the defaults of `loss/TERM` and `eval/metric` that depend on the task's own `sections`, by name.

        They come on top of `loss_weights` and `metric`.
        """
        return {}

    def load_pretrained(self) -> None:
        """Fetch and load starting weights. It is not called for a resume, a finetune or a fork, which have weights
        already.
        """

    def collate(self, samples: list[Any], step: int | None) -> Any:
        """Make a batch of `samples`. It may run in a loader worker. `step` is the training step that the batch is for,
        or None outside training.
        """
        return default_collate(samples)

    def fingerprint(self, split: str) -> str | None:
        """Return text that changes whenever the samples or labels of `split` do.

        With it, the runner notices changed data on a resume, and ranks together only runs that were scored on the same
        data. Without it, only the split's length and the data settings are compared.
        """
        return None

    def draw(self, batch: Any) -> "dict[str, Image]":
        """Return named images of the model's work on `batch`, which holds the same validation samples each time."""
        return {}

    def draw_scores(self, records: list[dict[str, Any]]) -> "dict[str, Image]":
        """Return named images made from a whole split's `records`, such as a confusion matrix."""
        return {}

    def results(self, records: list[dict[str, Any]], split: str) -> Any:
        """Return what `runner eval --predictions` writes as JSON for the `records` of `split`. By default, the records
        themselves.
        """
        return records

    def configure_result_files(self, records: list[dict[str, Any]]) -> Mapping[str, str] | None:
        """Return texts by file name, for a benchmark that takes a folder of files in place of the JSON of `records`.

        `runner eval --predictions` writes them, unless the name that it is given ends in `.json`.
        """
        return None

    def read(self, path: Path) -> Any:
        """Return one unlabelled sample from the file at `path`, for `runner predict`. By default it opens an image and
        calls `read_image`.
        """
        from PIL import Image

        from runner.data import images

        return self.read_image(Image.fromarray(images.read_image(path, formats=images.readable_formats())), str(path))

    def read_image(self, image: "Image", name: str) -> Any:
        """Return the sample of an upright RGB `image`, whose file is called `name`.

        Define this in place of `read`, and the runner opens the images and videos for you.
        """
        raise NotImplementedError

    def annotate(self, image: "Image", record: dict[str, Any], scores: Mapping[str, float]) -> "Image":
        """Return a copy of `image` with its prediction, `record`, drawn on it. `scores` are the weights' validation
        scores. They are empty unless they were measured with these weights and settings.
        """
        raise NotImplementedError

    def evaluation_dataset(self, split: str) -> Datasets | None:
        """Return `split` without augmentation, for `runner eval`. By default it calls `dataset`."""
        return self.dataset(split)

    def embedding_dataset(self, split: str) -> Datasets | None:
        """Return the samples of `split` whose features `runner extract` writes. By default it calls
        `evaluation_dataset`.
        """
        return self.evaluation_dataset(split)

    def sample_names(self, split: str) -> Sequence[str] | None:
        """Return the names of the samples of `embedding_dataset(split)`, in order. Without them the samples are
        numbered.

        A run also records the names of its training samples, to know them again in a split that is scored. So a name
        must mean one sample, in all splits.
        """
        return None

    def embed(self, batch: Any) -> Tensor:
        """Return the features of `batch`, with a row for each sample, for `runner extract`."""
        raise NotImplementedError

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """Return groups of parameters by name. A section `[optim.NAME]` gives a group optimizer settings of its own."""
        return {}

    def configure_updates(self) -> Sequence[Update]:
        """Return the updates of each step, for a task that has several. By default there is one, of all parameters.

        They run in order on the same batch, each as `forward(batch, update=name)`. Each changes only its own groups,
        and sees the weights that the one before left.

            return [runner.Update("critic", ["critic"]), runner.Update("generator", ["generator"], every=5)]
        """
        return ()

    def configure_after_step(self) -> None:
        """Change the task's own state after each training step, as a mean teacher does. It runs without gradients.

        Keep that state in parameters and buffers. For what is no tensor, define torch's `get_extra_state` and
        `set_extra_state`.
        """

    def configure_sampler(self, size: int, epoch: int, generator: torch.Generator) -> Iterable[int]:
        """Return the indices of the training samples of one `epoch`, in order. The training set has `size` samples.

        Indices may repeat or be left out, and epochs may differ in length. The result must follow from the arguments
        and the data alone, since it is asked for ahead of time. Draw from `generator` or from a global one.
        """
        raise NotImplementedError

    def configure_classes(self, dataset: Dataset[Any]) -> Sequence[Iterable[Hashable]] | None:
        """Return the classes that each sample of the training `dataset` shows. `train/sampling` needs them.

        return [[label] for label in dataset.labels]
        """
        ask = getattr(dataset, "sample_classes", None)
        return ask() if callable(ask) else None

    def configure_layers(self) -> Sequence[Iterable[nn.Parameter]]:
        """Return the parameters of each layer of a pretrained backbone, from its input to its output.

        `train/freeze_layers` and `optim/layer_decay` need them.

            return [layer.parameters() for layer in (self.embedding, *self.blocks)]
        """
        return ()

    def configure_scoring(self) -> Mapping[str, Any]:
        """Return the settings that change what the scores mean, such as the distance within which a point is right.

        Runs are ranked together only if these are equal. Give JSON values. Leave out a setting that has its default,
        so that adding this method keeps earlier runs comparable.
        """
        return {}

    def configure_checks(self, datasets: Mapping[str, Dataset[Any]]) -> None:
        """Check the `datasets`, given by split, before training or `runner eval` uses them.

        Raise `runner.InputError` for what would stop the run later, and log a warning for what the user should know.
        It is called once, in one process.
        """

    def configure_threshold(self, threshold: float) -> None:
        """Leave out of the records what scores no more than `threshold`.

        It takes `runner predict --threshold` for a task that has no setting `model/threshold`.
        """
        raise NotImplementedError

    def configure_operating_point(self, thresholds: Mapping[str, float]) -> None:
        """Leave out of the records what does not reach the `thresholds` that `runner threshold` has chosen.

        They hold `threshold`, and `threshold/CLASS` for each class that has its own.
        """

    def configure_operating_scores(self, records: list[dict[str, Any]], thresholds: Mapping[str, float]) -> Scores:
        """Return further scores of a split's `records`, at the `thresholds` that were chosen on `val`.

        `runner eval` calls it for the other splits, if the task has a score named `threshold`.
        """
        return {}

    def configure_uses(self) -> Mapping[str, Sequence[Use]]:
        """Return where each setting has an effect, by `section/key`. One that is not listed has an effect everywhere.

        A command refuses a `-m` that it would ignore. Training warns of a setting that has no use at all.

            return {"model/dropout": ["train"], "model/beams": ["eval", "predict"]}

        The uses are `start` (`describe` and `load_pretrained`), `train` (training steps and their samples), `loss`,
        `data` (reading a split), `eval`, `predict`, `annotate` and `extract`.
        """
        return {}

    def graph(self) -> Graph | None:
        """Return the `Graph` that `runner export` writes as ONNX, or None if there is none."""
        return None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile each submodule that has parameters, in place, so that no weight is renamed. `system/compile` calls
        it.

        `forward` itself stays as it is, because it sees the step and labels of every length.
        """
        parts = list(self.children())
        for part in parts:
            if type(part).forward is nn.Module.forward:  # a list or a dict of parts
                parts += part.children()
            elif any(True for _ in part.parameters()):
                part.compile(*args, **kwargs)

    def log(self, name: str, value: float | Tensor) -> None:
        """Record `value`, a number that is no loss, as the metric `train/<name>`. Call it from `forward`."""
        if self._logged is not None:
            self._logged[name] = value.detach().clone() if isinstance(value, Tensor) else value  # it is read later


def calls_of(task: Task) -> list[dict[str, str]]:
    """The keyword arguments of each call of `forward` that gives some of the losses of `task`, in order."""
    return [{"update": update.name} for update in task.configure_updates()] or [{}]


def score_mode(task: type[Task], score: str) -> str:
    """Whether the `score` of this `task` is best at its `min` or its `max`."""
    return "min" if score == "loss" or score in task.lower_is_better else task.mode


def defines(task: type[Task], method: str) -> bool:
    """Whether `task` overrides the optional `method`."""
    return inspect.getattr_static(task, method) is not inspect.getattr_static(Task, method)
