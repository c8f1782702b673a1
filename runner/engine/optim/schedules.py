"""What the learning rates are multiplied by in each step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.config import schedules as kinds
from runner.config import signatures
from runner.config.merged import Config
from runner.engine.serialization import to_serializable
from runner.engine.timeline import Timeline
from runner.errors import InputError

MAIN = "schedule"


class Schedules:
    """The schedules of a run: that of `[schedule]`, and those of its groups.

    Args:
        config: Gives their settings.
        timeline: The run's length.
        classes: The user's own schedules, by section.
    """

    def __init__(self, config: Config, timeline: Timeline, classes: Mapping[str, type]) -> None:
        self._sections, self._timeline = config.schedules, timeline
        self._objects: dict[str, Any] = {}
        """The schedules that are no pure functions of the step, by section."""
        for name, section in self._sections.items():
            if name in classes:
                self._objects[name] = _build(classes[name], config, name, timeline)
            elif isinstance(section, kinds.PlateauSchedule):
                self._objects[name] = Plateau(section, config.eval.metric, config.eval.mode)

    @property
    def follow_scores(self) -> bool:
        """Whether any of them acts on the evaluations."""
        return any(hasattr(schedule, "after_eval") for schedule in self._objects.values())

    def factor(self, step: int, section: str = MAIN) -> float:
        """The factor of the schedule in `section`, in the step that follows `step` finished ones."""
        factor = lr_factor(self._sections[section], self._timeline, step)
        if section not in self._objects:
            return factor
        own = self._objects[section].factor(step)
        if not (hasattr(own, "__float__") and 0 <= float(own) < math.inf):
            raise InputError(f"The factor of [{section}] is {own!r:.40} at step {step}. Return a number of 0 or more.")
        return factor * float(own)

    def group_factors(self, step: int) -> dict[str, float]:
        """The factor after `step` steps of each group that has its own schedule."""
        return {name.partition(".")[2]: self.factor(step, name) for name in self._sections if name != MAIN}

    def after_eval(self, scores: Mapping[str, float]) -> None:
        """Tell them the `scores` of an evaluation. Call it on every rank, before the checkpoint is saved."""
        for schedule in self._objects.values():
            if hasattr(schedule, "after_eval"):
                schedule.after_eval(dict(scores))

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint's entry for the schedules that have a state."""
        states = {
            section: {"name": self._sections[section].name, "state": schedule.state_dict()}
            for section, schedule in self._objects.items()
            if hasattr(schedule, "state_dict")
        }
        return {"schedules": to_serializable(states, "The schedule's state")} if states else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore them from the checkpoint `state`. A fork's schedule of another kind starts afresh."""
        for section, saved in state.get("schedules", {}).items():
            if section in self._objects and saved["name"] == self._sections[section].name:
                self._objects[section].load_state_dict(saved["state"])


@dataclass
class Plateau:
    """Lowers the learning rate as `settings` say, when the score `metric` stops moving towards its `mode`."""

    settings: kinds.PlateauSchedule
    metric: str
    mode: str
    scale: float = 1.0
    best: float | None = None
    waited: int = 0
    """The evaluations since the best score or the last drop. It is below 0 during a cooldown."""

    def factor(self, step: int) -> float:
        """The product of the drops so far, whatever the `step`."""
        return self.scale

    def after_eval(self, scores: Mapping[str, float]) -> None:
        """Count an evaluation with these `scores`, and drop if it is time."""
        score, settings = scores[self.metric], self.settings
        gain = math.inf if self.best is None else (score - self.best) * (1 if self.mode == "max" else -1)
        self.waited += 1
        if math.isfinite(score) and gain > settings.threshold * abs(self.best or 0):
            self.best, self.waited = score, min(self.waited, 0)
        if self.waited >= settings.patience:
            self.scale, self.waited = max(self.scale * settings.gamma, settings.final), -settings.cooldown

    def state_dict(self) -> dict[str, Any]:
        """What it has seen so far."""
        return {"scale": self.scale, "waited": self.waited, "best": {f"{self.mode} {self.metric}": self.best}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore that `state`. A fork that follows another score has no best yet."""
        self.scale, self.waited = state["scale"], state["waited"]
        self.best = state["best"].get(f"{self.mode} {self.metric}")


def lr_factor(schedule: kinds.ScheduleSection, timeline: Timeline, step: int) -> float:
    """What `schedule` multiplies `optim/lr` by, in the step that follows `step` finished ones of `timeline`.

    For a plateau or a user's schedule, this is the warm-up alone.
    """
    warmup, total = timeline.steps(schedule.warmup), timeline.total_steps
    rising = min((step + 1) / warmup, 1.0) if warmup else 1.0
    if schedule.name == "constant":
        return rising
    match schedule:
        case kinds.AnnealingSchedule():
            done = _share(step, warmup, total)
            return rising * _between(schedule.final, _half_cosine(done) if schedule.name == "cosine" else 1 - done)
        case kinds.PolynomialSchedule():
            return rising * _between(schedule.final, math.pow(1 - _share(step, warmup, total), schedule.power))
        case kinds.WarmupStableDecaySchedule():
            return rising * _between(schedule.final, 1 - _share(step, timeline.point(schedule.decay_from), total))
        case kinds.OneCycleSchedule():
            if step < (peak := timeline.point(schedule.peak) - 1):
                return rising * _between(schedule.initial, 1 - _half_cosine(step / peak))
            return rising * _between(schedule.final, _half_cosine(_share(step, max(peak, 0), total - 1)))
        case kinds.RestartSchedule():
            return rising * _between(schedule.final, _half_cosine(_in_cycle(schedule, timeline, step, warmup)))
        case kinds.StepSchedule():
            return rising * schedule.gamma ** math.floor(timeline.count(schedule.every, step))
        case kinds.MultistepSchedule():
            return rising * schedule.gamma ** sum(step >= timeline.steps(mark) for mark in schedule.milestones)
        case kinds.ExponentialSchedule():
            return rising * math.pow(schedule.gamma, timeline.count(schedule.every, step))
    return rising


def _share(step: int, first: int, last: int) -> float:
    return min(max(step - first, 0) / max(last - first, 1), 1)


def _half_cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _between(lowest: float, height: float) -> float:
    return lowest + (1 - lowest) * height


def _in_cycle(schedule: kinds.RestartSchedule, timeline: Timeline, step: int, warmup: int) -> float:
    """The share of its cycle that is done. The rounding keeps a restart from coming a step late."""
    done = round(max(timeline.count(schedule.every, step) - timeline.count(schedule.every, warmup), 0), 9)
    if (growth := schedule.growth) == 1:
        return done % 1
    length = math.pow(growth, math.floor(math.log(done * (growth - 1) + 1, growth) + 1e-8))
    return max(done - (length - 1) / (growth - 1), 0) / length


def _build(cls: type, config: Config, section: str, timeline: Timeline) -> Any:
    wanted = {name for name, _, _ in signatures.parameters(cls)}
    given = {name: getattr(timeline, name) for name in signatures.GIVEN_TO_SCHEDULES} | dict(config.located(section))
    if hasattr(cls, "after_eval") and not (hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")):
        raise InputError(
            f"{cls.__name__} has after_eval, so a resumed run needs what it has learnt. Give it state_dict and "
            "load_state_dict."
        )
    return cls(**{name: value for name, value in given.items() if name in wanted})
