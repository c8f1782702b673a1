"""Keep a copy of a review among the artifacts of its run, and so in MLflow."""

import logging
import shutil
from pathlib import Path

from runner.analysis.review.page import PAGE, SUSPECTS
from runner.analysis.scored import Scored
from runner.system import atomic

log = logging.getLogger(__name__)


def keep_with_run(scored: Scored, folder: Path, is_plain: bool) -> None:
    """Copy the review in `folder` to the run that was `scored`, if there is one.

    It must be of the run's own code and data, and `is_plain`: the command changed no setting.
    """
    if scored.run is None:
        return
    if not (is_plain and scored.is_as_recorded):
        log.info("This review is not kept with the run, because its settings, data or code are others.")
        return
    from runner.deploy.evaluate import copy_to_mlflow  # a review of a file of results needs no torch

    kept = scored.run.artifacts / "reviews" / f"{scored.split}-{scored.step:08d}"
    try:
        for name in PAGE, SUSPECTS:
            with atomic.replacing(kept / name) as copy, (folder / name).open("rb") as file:
                shutil.copyfileobj(file, copy)
        copy_to_mlflow(scored.run)
    except OSError as error:
        log.warning("This review is not kept with the run: %s.", error.strerror)
