"""The learning rate, as a pure function of the step."""

import math

from runner.config import standard
from runner.engine.timeline import Timeline


def lr_factor(schedule: standard.ScheduleSection, timeline: Timeline, step: int) -> float:
    """What `schedule` multiplies `optim/lr` by, in the step that follows `step` finished ones of `timeline`."""
    warmup = timeline.steps(schedule.warmup)
    rising = min((step + 1) / warmup, 1.0) if warmup else 1.0
    match schedule:
        case standard.AnnealingSchedule():
            done = max(step - warmup, 0) / max(timeline.total_steps - warmup, 1)
            left = (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else 1 - done
            return rising * (schedule.final + (1 - schedule.final) * left)
        case standard.StepSchedule():
            return rising * schedule.gamma ** (step // timeline.steps(schedule.every))
        case standard.MultistepSchedule():
            return rising * schedule.gamma ** sum(step >= timeline.steps(mark) for mark in schedule.milestones)
        case standard.ExponentialSchedule():
            return rising * math.pow(schedule.gamma, step / timeline.steps(schedule.every))
    return rising
