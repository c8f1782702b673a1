"""What a run's settings mean to its task: which of them it ignores, and which define its scores."""

import logging
from typing import Any

from runner.config.merged import Config, plain
from runner.config.ramps import parse_weight
from runner.engine.serialization import as_json
from runner.engine.task import Task
from runner.errors import abridge

log = logging.getLogger(__name__)


def warn_of_unused(task: Task, config: Config) -> None:
    """Name the settings of `config` that `task` ignores. They are in the ids of runs, so they cannot be refused."""
    uses = task.configure_uses()
    if unused := [key for key in _not_default(config) if key in uses and not uses[key]]:
        log.warning("With the other settings as they are, these have no effect but on the id: %s.", abridge(unused, 20))


def scoring(task: Task, config: Config) -> dict[str, Any]:
    """The settings of `config` that define the scores of `task`, with those of the loss if runs are ranked by it."""
    found = dict(as_json(task.configure_scoring()))
    if config.eval.metric == "loss":
        uses, usual = task.configure_uses(), {term.lower(): parse_weight(w) for term, w in task.loss_weights.items()}
        found |= {key: value for key, value in _not_default(config).items() if "loss" in uses.get(key, ())}
        found |= {f"loss/{term}": plain(weight) for term, weight in config.loss.items() if weight != usual.get(term, 1)}
    return found


def _not_default(config: Config) -> dict[str, Any]:
    """The values of the task's own keys that are not their defaults."""
    return {
        f"{name}/{key}": plain(value)
        for name, section in {"task": config.task, **config.task_sections}.items()
        for key, value in section
        if value != type(section).model_fields[key].get_default(call_default_factory=True, validated_data=dict(section))
    }
