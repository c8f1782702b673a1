"""Points in a run, such as `75%`, and ramps: loss weights that change between two such points."""

import math
import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import CoreSchema, core_schema

from runner.config.intervals import Interval

_RAMP = re.compile(
    r"(?:(?P<start>\S+?)\s*->\s*)?(?P<end>[^\s>]+)(?:\s+(?P<shape>linear|exponential))?"
    r"(?:\s+from\s+(?P<begins>.+?))?(?:\s+to\s+(?P<ends>.+))?"
)
_FORMS = "it should be a number, or a ramp such as '0 -> 1', '0.1 -> 1 exponential to 50%' or '1 from 5 epochs'"


@dataclass(frozen=True)
class RunPoint:
    """A point in a run. `at` is a fraction of the whole run, or a number of steps or epochs from its start."""

    at: float | Interval

    @classmethod
    def parse(cls, value: object) -> "RunPoint":
        """Parse a `value` such as `75%`, `0.75` or `10 epochs`. Raises ValueError for anything else."""
        if isinstance(value, RunPoint):
            return value
        text = str(value).strip()
        try:
            if re.fullmatch(r"[\d.]+\s*%?", text):
                fraction = float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
                if 0 <= fraction <= 1:
                    return cls(round(fraction, 10))
            elif (interval := Interval.parse(text)).unit != "second" and text[0].isdigit():
                return cls(interval or 0.0)
        except ValueError:
            pass
        raise ValueError("it should be a point in the run, such as '75%', '0.75', '10 epochs' or '500 steps'")

    def in_steps(self, steps_per_epoch: int, total_steps: int) -> int:
        """The step at this point, in a run of `total_steps` with `steps_per_epoch`."""
        return self.at.in_steps(steps_per_epoch) if isinstance(self.at, Interval) else round(self.at * total_steps)

    def __str__(self) -> str:
        return str(self.at) if isinstance(self.at, Interval) else f"{100 * self.at:.8f}".rstrip("0").rstrip(".") + "%"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse)


@dataclass(frozen=True)
class Ramp:
    """A loss weight that goes from `start` to `end` between the points `begins` and `ends`.

    Its `shape` is `linear` or `exponential`. Before and after those points it is constant.
    """

    start: float
    end: float
    shape: str
    begins: RunPoint
    ends: RunPoint

    def at(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        """The weight once `step` steps are finished, in a run of `total_steps` with `steps_per_epoch`.

        A ramp that lasts to the run's end reaches its final weight in the last step.
        """
        first, last = (point.in_steps(steps_per_epoch, total_steps) for point in (self.begins, self.ends))
        last = last - 1 if last == total_steps else last
        if step < first or step >= last:
            return self.start if step < first else self.end
        done = (step - first) / (last - first)
        if self.shape == "exponential":
            return self.start * math.pow(self.end / self.start, done)
        return self.start + (self.end - self.start) * done

    def __str__(self) -> str:
        return f"{self.start!r} -> {self.end!r} {self.shape} from {self.begins} to {self.ends}"


def parse_weight(value: object) -> float | Ramp:
    """Parse a `value` of the `[loss]` section: a number, or a ramp such as `0 -> 1`. Raises ValueError otherwise."""
    match = _RAMP.fullmatch(" ".join(str(value).lower().split()))
    if not match or ((match["shape"] or match["ends"]) and not match["start"]):
        raise ValueError(_FORMS)
    try:
        start, end = (float(match[name] or 0) + 0.0 for name in ("start", "end"))
    except ValueError:
        raise ValueError(_FORMS) from None
    if not (0 <= start < math.inf and 0 <= end < math.inf):
        raise ValueError("a loss weight should be a number, 0 or more")
    if not (match["start"] or match["begins"]):
        return end
    if match["shape"] == "exponential" and not (start and end):
        raise ValueError("an exponential ramp cannot start or end at 0; write a small number, as in '0.01 -> 1'")
    begins = RunPoint.parse(match["begins"] or 0)
    ends = RunPoint.parse(match["ends"] or 1) if match["start"] else begins  # `1 from 5 epochs` is a switch
    return Ramp(start, end, match["shape"] or "linear", begins, ends)
