"""The sections that every run has. A default in a section that enters the id can never change."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt

from runner.config.intervals import OFF, Interval
from runner.config.ramps import RunPoint
from runner.config.section import Section, added
from runner.config.slurm import SlurmSection


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error}); 'any text' is written .*") from None
    return pattern


def _is_renaming(text: str) -> str:
    if text.count("=") != 1:
        raise ValueError("it should be OLD=NEW, the start of a name in the source and in the task")
    return text


def _not_wall_time(interval: Interval) -> Interval:
    if interval.unit == "second":
        raise ValueError("it should be in steps or epochs, because wall time would make the weights unrepeatable")
    return interval


def _not_off(interval: Interval) -> Interval:
    if not interval:
        raise ValueError("it should be a number of steps or epochs above zero")
    return interval


def _has_a_unit(size: ByteSize) -> ByteSize:
    if 0 < size < 1000:
        raise ValueError("it should have a unit, as in '8 GB'")
    return size


Patterns = Annotated[
    tuple[Annotated[str, AfterValidator(_compiles)], ...], AfterValidator(lambda found: tuple(sorted(set(found))))
]
StepInterval = Annotated[Interval, AfterValidator(_not_wall_time)]
PositiveStepInterval = Annotated[StepInterval, AfterValidator(_not_off)]
Precision = Literal["fp32", "bf16", "fp16"]


class TaskSection(Section):
    """What to train. The plain arguments of the task's constructor are keys here too."""

    name: str
    """`centernet`, `yolo2`, `torchvision`, `classify`, `siamese`, `keypoints`, `file.py:Class` or `module:Class`."""
    version: str = "1"
    """Any text. Change it to get a new run after changing the task's code or data."""


class TrainSection(Section):
    """How long, and in what batches."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the first weights, the sample order, augmentation and dropout."""
    epochs: PositiveInt | None = 10
    """Passes over the training set. Of `epochs` and `steps`, the one set later wins."""
    steps: PositiveInt | None = None
    """Optimizer steps."""
    batch_size: PositiveInt = 16
    """Samples in one optimizer step, over all processes."""
    drop_last: bool = added(False)
    """Leave out an epoch's last batch when it is short."""
    accumulate: PositiveInt = 1
    """Each process works through its share of a batch in this many pieces, to save memory."""
    clip: PositiveFloat | None = None
    """The largest norm of the whole gradient."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU that has it and fp32 elsewhere; a resumed run keeps what was chosen."""
    sync_batchnorm: bool = True
    """On several GPUs, compute BatchNorm's statistics over all of them."""
    freeze: Patterns = ()
    """Regexes, matched from the start of a weight's name, of weights that stay as they are."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = added(None)
    """The decay, such as 0.999, of a moving average of the weights. The average is what is scored and kept as best."""
    swa: RunPoint | None = added(None)
    """From this point (`75%`, `10 epochs`) on, a plain average of the weights is what is scored and kept as best."""
    swa_every: PositiveStepInterval = added(Interval(1, "epoch"))
    """How often the weights join that average. The last step's always do."""
    swa_batches: PositiveInt = added(200)
    """The training batches (at most an epoch's) on which BatchNorm's statistics are taken anew for that average."""
    nonfinite: Literal["fail", "skip"] = added("fail")
    """What a step with a NaN or infinite loss or gradient does."""
    nonfinite_limit: PositiveInt = added(10)
    """With `skip`, the run fails at this many such steps in a row."""


class OptimSection(Section):
    """The optimizer. Its own arguments (`weight_decay`, `momentum`) are keys too, in the id only where written."""

    name: str = "adamw"
    """Any optimizer of `torch.optim`, or `package.module:Class` or `file.py:Class`."""
    lr: float = Field(default=0.001, ge=0)
    """The learning rate, before the schedule scales it."""
    no_decay: bool = added(False)
    """Spare biases and the weights of normalisation layers (all with one dimension) the weight decay."""


class GroupSection(Section):
    """Weights with settings of their own. The optimizer's arguments are keys too, by default those of `[optim]`."""

    match: Patterns = ()
    """Regexes, matched from the start of a weight's name. Without them, GROUP is one of the task's own groups."""
    name: str | None = None
    """Another optimizer, which takes only `lr` from `[optim]`."""
    lr: Annotated[float, Field(ge=0)] | None = None
    """The learning rate, before the schedule scales it."""


class ScheduleSection(Section):
    """The learning rate over time. Each schedule has its own further keys."""

    name: Literal["constant", "cosine", "linear", "step", "multistep", "exponential"] = "constant"
    """The schedule."""
    warmup: StepInterval = OFF
    """The rate rises linearly for this many steps or epochs."""


class AnnealingSchedule(ScheduleSection):
    final: float = Field(default=0.0, ge=0, le=1)
    """The rate at the end, as a share of `optim/lr`."""


class StepSchedule(ScheduleSection):
    every: PositiveStepInterval
    """The steps or epochs between drops."""
    gamma: PositiveFloat = 0.1
    """Each drop multiplies the rate by this."""


class MultistepSchedule(ScheduleSection):
    milestones: tuple[PositiveStepInterval, ...] = Field(min_length=1)
    """When the rate drops, as in `60 epochs, 90 epochs`."""
    gamma: PositiveFloat = 0.1
    """Each drop multiplies the rate by this."""


class ExponentialSchedule(ScheduleSection):
    every: PositiveStepInterval = Interval(1, "epoch")
    """The steps or epochs over which the rate shrinks, smoothly, by `gamma`."""
    gamma: PositiveFloat = 0.95
    """The factor."""


SCHEDULES: dict[str, type[ScheduleSection]] = {
    "constant": ScheduleSection,
    "cosine": AnnealingSchedule,
    "linear": AnnealingSchedule,
    "step": StepSchedule,
    "multistep": MultistepSchedule,
    "exponential": ExponentialSchedule,
}


class FinetuneSection(Section):
    """Where a finetuned run's first weights come from. `runner finetune` fills this in."""

    source: str | None = added(None)
    """The SHA-256 digest of the source's weights."""
    ignore: Patterns = added(())
    """Regexes, matched from the start of a weight's name, of weights that are not taken from the source."""
    rename: tuple[Annotated[str, AfterValidator(_is_renaming)], ...] = added(())
    """Each `OLD=NEW` changes how the source's names start: `model.=` drops a prefix, and `=backbone.` adds one."""


class ForkSection(Section):
    """The checkpoint whose whole state a forked run starts from. `runner fork` fills this in."""

    source: str | None = added(None)
    """The SHA-256 digest of that checkpoint's weights."""
    step: NonNegativeInt | None = added(None)
    """Its step in the parent run."""


class EvalSection(Section):
    """Scoring on the `val` split. `every`, `first` and `batch_size` are outside the id."""

    metric: str = ""
    """The score that picks best.pt. By default the task's `metric`; `loss` is the validation loss."""
    mode: Literal["max", "min"] = "max"
    """Whether more or less is better. By default the task's `mode`, and `min` for a loss or an error."""
    limit: PositiveInt | None = None
    """While training, score at most this many samples, evenly spaced through the split."""
    patience: PositiveInt | None = None
    """Finish after this many evaluations in a row with no better score. `every` then enters the id."""
    every: Interval = Interval(1, "epoch")
    """How often to evaluate. The last step is always evaluated."""
    first: bool = False
    """Also score the weights before the first step. That score is recorded, but never becomes the best."""
    batch_size: PositiveInt | None = None
    """Samples at a time in each process. By default as many as in training."""


class RunSection(Section):
    """Labels for people."""

    name: str | None = None
    """Accepted wherever a command takes a run."""
    experiment: str = Field(default="runner", min_length=1, max_length=250)
    """The MLflow experiment."""
    tags: tuple[str, ...] = ()
    """Words, or `key=value` pairs."""
    note: str | None = None
    """Free text, which MLflow shows as the run's description."""
    sweep: str | None = None
    """The sweep that the run belongs to. In MLflow the runs of a sweep are nested under one of this name."""
    extends: tuple[str, ...] = ()
    """Config files, relative to this one, that are read before it."""


class SaveSection(Section):
    """Checkpoints. One is also saved at each evaluation, at a pause and at the end."""

    every: Interval = Interval(600, "second")
    """How often to save."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay. best.pt is kept apart from them."""


class LogSection(Section):
    """What is recorded. The last step is recorded too, unless the interval is `off`."""

    scalars: Interval = Interval(10, "step")
    """How often to record that step's losses, learning rate and speed."""
    images: Interval = Interval(300, "second")
    """How often to draw the task's pictures."""
    parameters: Patterns = ()
    """Regexes of the weights whose norms and histograms, and those of their gradients, are recorded. By default all."""
    histograms: Interval | None = None
    """How often to record them. By default each epoch if `parameters` is set, and otherwise never."""
    system: Interval = Interval(30, "second")
    """How often to record the use of the processor, the memory and the GPUs."""

    @property
    def histogram_interval(self) -> Interval:
        if self.histograms is not None:
            return self.histograms
        return Interval(1, "epoch") if self.parameters else OFF


class CallbackSection(Section):
    """A callback's options. The plain arguments of its constructor are keys too."""

    every: Interval | None = None
    """How often `after_step` is called. By default the class's `every`."""


class TrackingSection(Section):
    """Where the run is copied to."""

    mlflow: str | None = None
    """A tracking URI, or `off` (until `runner sync`). By default `MLFLOW_TRACKING_URI`, else a store in the root."""


class SystemSection(Section):
    """The machine."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` is `cuda` where a GPU is visible, else `cpu`."""
    processes: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """`auto` is one for each visible GPU, or one on the CPU."""
    workers: Literal["auto"] | Annotated[NonNegativeInt, Field(le=1024)] = "auto"
    """Loader workers of each process. `auto` is none on the CPU, and the spare cores (up to 8) beside a GPU."""
    cache: Literal["auto", "off"] | Annotated[ByteSize, AfterValidator(_has_a_unit)] = "auto"
    """Memory on each machine for decoded images, such as `8 GB`. `auto` is a quarter of what is free."""
    compile: bool = False
    """Run the task's parts through `torch.compile`."""
    channels_last: Literal["auto"] | bool = "auto"
    """Lay convolutions out with the channels innermost. `auto` does on a GPU in half precision, if the task allows."""
    deterministic: bool = False
    """Use only deterministic kernels, which a bit-identical resume needs on a GPU."""


STANDARD: dict[str, type[Section]] = {
    "task": TaskSection,
    "train": TrainSection,
    "optim": OptimSection,
    "schedule": ScheduleSection,
    "finetune": FinetuneSection,
    "fork": ForkSection,
    "eval": EvalSection,
    "run": RunSection,
    "save": SaveSection,
    "log": LogSection,
    "tracking": TrackingSection,
    "system": SystemSection,
    "slurm": SlurmSection,
}
RESERVED = {*STANDARD, "loss", "callbacks"}
"""Names that a task cannot give to a section of its own."""
