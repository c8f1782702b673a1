"""`runner eval`: score a trained task on a split, and record that on its run."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner import logs
from runner.deploy import thresholds
from runner.deploy.overlap import Overlap
from runner.deploy.overrides import computes_loss, refuse_unused
from runner.engine.drawings import drawn
from runner.engine.evaluation import Evaluation, Evaluator
from runner.engine.loading.datasets import Split, open_split
from runner.engine.loading.fingerprints import Fingerprint, data_changes, fingerprint
from runner.engine.serialization import as_json
from runner.engine.task import Scores, defines
from runner.engine.trained import Trained
from runner.errors import InputError, abridge
from runner.store import evaluations, lock
from runner.store.directory import RunDirectory, save_images
from runner.store.mlflow import mirror
from runner.store.mlflow.target import choose_sync_target
from runner.system import atomic

log = logging.getLogger(__name__)

RESULTS_MARKER = ".results"  # in a folder that `--predictions` wrote, and so may write again


@dataclass(frozen=True)
class Outcome:
    """The `evaluation` of the `scored` part of a `split`, of which `seen` samples were trained on, if that is known."""

    split: Split
    scored: Split
    evaluation: Evaluation
    seen: int | None


def score_split(trained: Trained, split_name: str, unseen: bool = False) -> Outcome:
    """Score the `trained` task on the split called `split_name`, and record nothing.

    With `unseen`, the samples that the weights or their ancestors were trained on are left out.
    """
    refuse_unused(trained, "eval", ("data", "eval", "loss") if computes_loss(trained) else ("data", "eval"))
    split = trained.open(split_name, "evaluation_dataset")
    trained.task.configure_checks({split_name: split.dataset})
    overlap = Overlap.of(trained, split)
    others = {name: Overlap.of(trained, other) for name, other in split.others.items()}
    scored = split
    if unseen and any(part.count != 0 for part in (overlap, *others.values())):
        scored = replace(overlap.unseen_part(), others={name: part.unseen_part() for name, part in others.items()})
    for part in (overlap, *others.values()):
        part.say(is_left_out=unseen)
    evaluation = Evaluator(trained.task, scored, trained.config, trained.placed()).evaluate()
    assert evaluation
    return Outcome(split, scored, evaluation, overlap.count and 0 if unseen else overlap.count)


def evaluate_trained(
    trained: Trained,
    split_name: str,
    predictions: Path | None,
    unseen: bool = False,
    more: Callable[[Outcome], dict[str, Any]] = lambda outcome: {},
) -> dict[str, Any]:
    """Score the `trained` task on the split called `split_name`, and return what `runner eval --json` prints.

    The task's results go to the file `predictions`, if one is given. `unseen` is as for `score_split`. What `more`
    gives is added to the result, and is not recorded on the run.
    """
    if predictions and not defines(type(trained.task), "score"):
        raise InputError(
            f"--predictions needs `predict` and `score`, and {type(trained.task).__name__} has no `score`."
        )
    outcome = score_split(trained, split_name, unseen)
    scores = as_json(_with_operating_scores(trained, outcome))
    result = {"split": split_name, "step": trained.state["step"], "metrics": scores, "samples": outcome.scored.size}
    result |= {"seen": outcome.seen} | ({"left_out": outcome.split.size - outcome.scored.size} if unseen else {})
    if predictions:
        _write_predictions(trained, outcome.evaluation.records, split_name, predictions)
    if trained.run and (objection := why_not_recorded(trained, outcome)):
        log.log(*objection)
    elif trained.run:
        _record(trained, trained.run, outcome, result)
    return result | more(outcome)


def why_not_recorded(trained: Trained, outcome: Outcome) -> tuple[int, str] | None:
    """The log level and the sentence that say why this `outcome` does not belong to the run of `trained`, if so."""
    assert trained.run
    start, name = "This evaluation is not recorded on the run", outcome.split.name
    if trained.altered:
        return logging.INFO, f"{start}, because it changes {abridge(sorted(trained.altered))}."
    if outcome.scored is not outcome.split:
        return logging.INFO, f"{start}, because it leaves samples out."
    if changed := _data_changes(trained.run, name, _fingerprint(trained, outcome.split)):
        return (
            logging.WARNING,
            f"{changed}. These scores are of the data as it is now, and are not recorded on the run.",
        )
    if trained.code_changes:
        return logging.WARNING, f"{start}, because its code has changed."
    if name == "val" and trained.task.configure_scoring().keys() - trained.run.read().scoring.keys():
        return logging.WARNING, f"{start}, whose own scores were measured by an earlier rule."
    return None


def scored_data(trained: Trained, outcome: Outcome) -> tuple[str, int]:
    """What tells the samples of this `outcome` of the `trained` task from others."""
    return _fingerprint(trained, outcome.split)["digest"], outcome.scored.size


def _write_predictions(trained: Trained, records: list[dict[str, Any]], split: str, path: Path) -> None:
    files = None if path.suffix.lower() == ".json" else trained.task.configure_result_files(records)
    if files is None:
        atomic.write_text(path, json.dumps(as_json(trained.task.results(records, split))))
        return
    # An evaluator would score the files of another split too, and a folder of labels has the same names.
    marker = path / RESULTS_MARKER
    there = sorted(file.name for file in path.iterdir() if file != marker) if path.is_dir() else []
    if path.is_file() or (there and not (marker.exists() and files.keys() >= set(there))):
        raise InputError(
            f"--predictions writes a folder for this model, and {path} holds other things. Name a new one."
        )
    for name, text in {RESULTS_MARKER: "", **files}.items():
        atomic.write_text(path / name, text)


def _with_operating_scores(trained: Trained, outcome: Outcome) -> Scores:
    """A threshold that is fitted on a split flatters it, so the one from `val` is applied too."""
    scores, name = outcome.evaluation.scores, outcome.split.name
    if "threshold" not in scores or name == "val" or not defines(type(trained.task), "configure_operating_scores"):
        return scores
    chosen, more = thresholds.chosen_on_val(trained), {}
    if not chosen:
        with suppress(InputError), logs.muted(logging.WARNING):  # there may be no such split
            chosen = {"threshold": score_split(trained, "val").evaluation.scores["threshold"]}
    if chosen:
        more = trained.task.configure_operating_scores(outcome.evaluation.records, chosen)
    honest = "Report those ending in _at_val, whose threshold was chosen on val" if more else "val gives none to apply"
    log.info("precision, recall and f1 are at the threshold that is best for %s itself. %s.", name, honest)
    names = list(scores)
    return {key: scores[key] for key in names[: names.index("threshold") + 1]} | more | scores


def _record(trained: Trained, run: RunDirectory, outcome: Outcome, result: dict[str, Any]) -> None:
    config, name = trained.config, outcome.split.name
    try:
        # An evaluation that is pending in training is for training to put in the metrics log.
        pending = name == "val" and trained.state.get("owes_evaluation")
        evaluations.record(run, result, _fingerprint(trained, outcome.split), in_metrics_log=not pending)
        if config.log.images and name != "val":
            images = drawn(trained.task.draw_scores(outcome.evaluation.records))
            save_images(run, result["step"], {f"{name}_{key}": image for key, image in images.items()})
        if not ("tracking/mlflow" in trained.settings and config.tracking.mlflow == "off"):
            copy_to_mlflow(run)
    except OSError as error:
        log.warning("This evaluation is not recorded on the run: %s.", error.strerror)


def _fingerprint(trained: Trained, split: Split) -> Fingerprint:
    """As training takes it: of the task's `dataset`, which need not have the length of its `evaluation_dataset`."""
    if split.name in ("train", "val") and defines(type(trained.task), "evaluation_dataset"):
        with logs.muted(logging.WARNING):  # its problems have just been reported
            split = open_split(trained.task, split.name, trained.config.train.seed) or split
    return fingerprint(trained.task, split, trained.config)


def _data_changes(run: RunDirectory, name: str, data: Fingerprint) -> str | None:
    """How the split differs from the one that the run trained with, or else from the one first scored."""
    record, since = run.read(), "was trained"
    if (before := record.fingerprints.get(name)) is None:
        before, since = evaluations.scored_data(run, name) or data, "was first scored on it"
    changes = data_changes({name: before}, {name: data})
    return f"Since run {record.id} {since}, {changes[0]}" if changes else None


def copy_to_mlflow(run: RunDirectory) -> None:
    """Bring the MLflow copy of `run` up to date, if it has one, and no mirror of its own is at work."""
    record = run.read()
    target = choose_sync_target(run, record)
    if run.mlflow_state().get("target", "") == target.public_uri and not lock.is_held(run.path):
        mirror.catch_up(run, record, target)
