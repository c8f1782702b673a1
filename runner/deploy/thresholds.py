"""The thresholds of a model, which are chosen on `val`: by its best F1 in training, or by `runner threshold`."""

import json
import logging
from typing import Any

from runner.config.keys import OF_ONE_DATA_SET
from runner.engine.checkpoint.format import scored_weights
from runner.engine.randomness.digest import digest
from runner.engine.task import Scores
from runner.engine.trained import Trained
from runner.errors import InputError
from runner.system import atomic

log = logging.getLogger(__name__)

FILE = "thresholds.json"
OF_THE_DATA = {"data/root", *OF_ONE_DATA_SET}
"""The settings that say which images are scored, and leave the model's scores as they are."""


def chosen_on_val(trained: Trained) -> Scores:
    """The `threshold` of the `trained` model and any `threshold/CLASS`, or none if they are not known for it."""
    if own := stored(trained, warns=False):
        return dict(own["thresholds"])
    scores = trained.state.get("scores") or {}
    return {"threshold": scores["threshold"]} if "threshold" in scores and _is_as_trained(trained) else {}


def stored(trained: Trained, warns: bool = True) -> dict[str, Any] | None:
    """The `rule` and the `thresholds` that `runner threshold` chose for the `trained` model, or None.

    It `warns` if they were chosen for other weights or settings.
    """
    if trained.run is None or not (file := trained.run.artifacts / FILE).exists():
        return None
    try:
        found = json.loads(file.read_bytes())
        rule, weights, thresholds = found["rule"], found["weights"], dict(found["thresholds"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Run `runner threshold` again.") from None
    if weights == _weights(trained) and _is_as_trained(trained):
        return {"rule": rule, "thresholds": thresholds}
    if warns and weights and "model/threshold" not in trained.settings:
        log.warning("The thresholds for %s were chosen for other weights or settings, and are not used.", rule)
    return None


def store(trained: Trained, rule: str, thresholds: Scores, is_default: bool) -> None:
    """Keep the `thresholds` that this `rule` gave with the run of the `trained` model.

    If that `is_default`, the file only says so, and the model is used as if none had been chosen.
    """
    assert trained.run
    weights = None if is_default else _weights(trained)
    entries = {"rule": rule, "step": trained.state["step"], "weights": weights, "thresholds": thresholds}
    atomic.write_json(trained.run.artifacts / FILE, entries)


def apply_stored(trained: Trained) -> bool:
    """Let the `trained` task report only what reaches its stored thresholds. Returns whether it has any."""
    if found := stored(trained):
        log.info("Only the boxes that reach the thresholds for %s on val are kept.", found["rule"])
        trained.task.configure_operating_point(found["thresholds"])
    return bool(found)


def _is_as_trained(trained: Trained) -> bool:
    return trained.altered_scoring <= OF_THE_DATA and not trained.code_changes


def _weights(trained: Trained) -> str:
    return digest(dict(scored_weights(trained.state))).hex()[:16]
