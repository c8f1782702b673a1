"""`runner eval`: score a trained task on a split, and record that on its run."""

import json
import logging
from pathlib import Path
from typing import Any

from runner.engine.batches import open_split
from runner.engine.evaluation import Evaluator
from runner.engine.portable import as_json
from runner.engine.recipe import missing_paths_explained
from runner.engine.recorder import save_pictures
from runner.engine.trained import Trained
from runner.errors import InputError, abridge, suggest
from runner.store import atomic, evaluations, lock, mirror, tracking
from runner.store.directory import RunDirectory

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


def assess(trained: Trained, split_name: str, predictions: Path | None) -> dict[str, Any]:
    config, step = trained.recipe.config, trained.state["step"]
    try:
        with missing_paths_explained(config):
            split = open_split(trained.task, split_name, config.train.seed)
    except Exception as error:
        if split_name in SPLITS:
            raise
        raise InputError(f"The task has no split {split_name!r} ({error!r}). {suggest(split_name, SPLITS)}") from None
    if split is None:
        raise InputError(f"The data has no {split_name} split. Choose another with --split: train, val or test.")
    evaluator = Evaluator(trained.task, split, config, trained.placed())
    evaluation = evaluator.evaluate()
    assert evaluation
    result = {"split": split_name, "step": step, "metrics": as_json(evaluation.scores)}
    if predictions:
        atomic.write_text(predictions, json.dumps(as_json(trained.task.results(evaluation.records, split_name))))
    if trained.run and trained.altered:
        log.info("This evaluation is not recorded on the run, because it changes %s.", abridge(sorted(trained.altered)))
    elif trained.run:
        try:
            # An evaluation that training still owes is training's to put in the journal.
            owed = split_name == "val" and trained.state.get("owes_evaluation")
            evaluations.record(trained.run, result, in_journal=not owed)
            if config.log.images and split_name != "val":
                pictures = trained.task.draw_scores(evaluation.records)
                save_pictures(trained.run, step, {f"{split_name}_{name}": image for name, image in pictures.items()})
            _copy_to_mlflow(trained.run)
        except OSError as error:
            log.warning("This evaluation is not recorded on the run: %s.", error.strerror)
    return result


def _copy_to_mlflow(run: RunDirectory) -> None:
    """Only for a run that is there already, and that has no mirror of its own at work."""
    record = run.read()
    target = tracking.choose_for_sync(run, record)
    if run.delivery().get("target", "") == target.public_uri and not lock.is_held(run.path):
        mirror.catch_up(run, record, target)
