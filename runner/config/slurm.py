"""The `[slurm]` section: what `--slurm` asks the scheduler for."""

import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from runner.config.intervals import Interval
from runner.config.section import Section

_RESERVED_OPTIONS = {
    "job-name",
    "signal",
    "output",
    "error",
    "open-mode",
    "array",
    "no-requeue",
    "ntasks",
    "ntasks-per-node",
}


def _wall_time(value: Any) -> Interval:
    """Parse a duration, also in sbatch's forms: minutes, `HH:MM:SS` or `D-HH:MM:SS`."""
    text = str(value).strip()
    if match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        text = f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds} s"
    with suppress(ValueError):
        if (interval := Interval.parse(f"{text} min" if text.isdecimal() else text)).unit == "second":
            return interval
    raise ValueError("it should be wall time, such as '12 h', '90 min' or 12:00:00")


def _word(text: str) -> str:
    if not re.fullmatch(r"[^\s'\"]+", text):
        raise ValueError("it should have no spaces or quotes")
    return text


def _option(text: str) -> str:
    if not (match := re.fullmatch(r"(?:--)?([a-z][a-z-]+)(=[^\n'\"]+)?", text)):
        raise ValueError(f"{text!r} should be a long option of sbatch, as in mail-type=END")
    if match[1] in _RESERVED_OPTIONS:
        raise ValueError(f"the runner decides on {match[1]} itself")
    return text.removeprefix("--")


Word = Annotated[str, AfterValidator(_word)]
WallTime = Annotated[Interval, BeforeValidator(_wall_time)]


class SlurmSection(Section):
    """The resources that `--slurm` asks for. A key that is `none` is left to the cluster's default."""

    partition: Word | None = None
    """The partition to submit to, or several with commas between them."""
    nodes: PositiveInt = 1
    """The number of machines."""
    gpus: NonNegativeInt = 0
    """The GPUs on each node. Each gets its own process. With 0, each node runs `system/processes` processes."""
    cpus: PositiveInt | None = None
    """The cores for each process, its loader workers included. The default is 4 with a GPU and 1 without."""
    memory: Annotated[str, Field(pattern=r"^\d+([KMGTkmgt][Bb]?)?$")] | None = None
    """The memory on each node, such as `64G`."""
    time: WallTime = Interval(4 * 3600, "second")
    """The time limit of one job, such as `12 h` or `12:00:00`. A run that needs longer is requeued."""
    grace: WallTime = Interval(120, "second")
    """How long before the time limit the run is told to save and stop."""
    requeues: NonNegativeInt = 100
    """How many times a job may requeue itself."""
    account: Word | None = None
    """The account to charge."""
    qos: Word | None = None
    """The quality of service."""
    constraint: Word | None = None
    """The features that the nodes must have."""
    options: tuple[Annotated[str, AfterValidator(_option)], ...] = ()
    """Further long options of sbatch, as in `mail-type=END, exclusive`."""
    setup: str | None = None
    """Shell lines that the job runs first, such as `module load cuda`."""
    check: bool = True
    """Read the data and build the model before submitting. Switch it off if only the nodes can see the data."""

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> Self:
        if self.grace.amount >= self.time.amount:
            raise ValueError(f"slurm/grace, {self.grace}, leaves nothing of slurm/time, {self.time}. Shorten it")
        return self
