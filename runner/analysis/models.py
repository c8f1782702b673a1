"""Run a trained model over a split, for `compare`, `review`, `threshold` and `eval --interval`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from runner.analysis import bootstrap
from runner.analysis.scored import Record, Scored
from runner.analysis.weighted.kitti import WeightedKitti
from runner.analysis.weighted.tally import WeightedScores
from runner.analysis.weighted.triplets import WeightedTriplets
from runner.config.settings import Settings
from runner.data.images import Pixels, read_image
from runner.deploy import thresholds
from runner.deploy.evaluate import Outcome, score_split, why_not_recorded
from runner.deploy.opening import opened
from runner.engine.evaluation import as_scores
from runner.engine.loading.datasets import Split
from runner.engine.loading.fingerprints import fingerprint
from runner.engine.loading.identities import sample_keys
from runner.engine.loading.sampler import evaluated_samples
from runner.engine.randomness.digest import digest
from runner.engine.task import defines, score_mode
from runner.engine.trained import Trained
from runner.errors import InputError
from runner.tasks.centernet.heads.base import Head
from runner.tasks.centernet.heads.box3d import Box3d
from runner.tasks.centernet.heads.interactions import Interactions
from runner.tasks.centernet.with_heads import WithHeads
from runner.tasks.classify import Classify
from runner.tasks.detector import Detector

PROBED = 16  # samples whose content is compared


def score_model(root: Path, reference: str, at: str | None, settings: Settings, trust: bool, split: str) -> Scored:
    """Score the model `reference` on `split`. `root`, `at`, `settings` and `trust` are as for `runner eval`."""
    with opened(root, reference, at, settings, trust, None) as trained:
        require_records(trained)
        return as_scored(trained, score_split(trained, split), reference)


def require_records(trained: Trained) -> None:
    """Refuse a `trained` task that has no record for each sample."""
    if not defines(type(trained.task), "score"):
        raise InputError(
            f"That needs a record of each sample. Give {type(trained.task).__name__} `predict` and `score`."
        )


def as_scored(trained: Trained, outcome: Outcome, name: str) -> Scored:
    """The `outcome` of scoring the `trained` task, which the user calls `name`."""
    task, config, split, scores = trained.task, trained.config, outcome.scored, outcome.evaluation.scores
    further = {key for key in scores if key.partition("/")[0] in split.others}  # these sets have no records
    scores = {key: value for key, value in scores.items() if key not in further and key != "loss"}
    modes = {key: score_mode(type(task), key) for key in scores} | {config.eval.metric: config.eval.mode}
    kind, pixels = _kind(trained)
    heads = task._heads if isinstance(task, WithHeads) and type(task).score is WithHeads.score else []
    built_in = {head: one for head in heads if (one := _weighted(head, outcome.evaluation.records))}
    owners = {name: head for head, one in built_in.items() for name in scores if one.has(name)}
    owners |= {name: head for head in heads if head not in built_in for name in head.score(outcome.evaluation.records)}
    return Scored(
        name,
        split.name,
        outcome.evaluation.records,
        scores,
        lambda records: as_scores(task.score(records)),
        next(key for key in (config.eval.metric, task.metric, *scores) if key in scores),
        [key for key, mode in modes.items() if mode == "min"],
        kind,
        type(task).score not in (Detector.score, WithHeads.score),
        getattr(task, "classes", ()) if pixels else (),
        pixels,
        {} if pixels else _samples(trained, split),
        outcome.seen,
        thresholds.chosen_on_val(trained).get("threshold"),
        trained.run,
        trained.state["step"],
        trained.run is not None and why_not_recorded(trained, outcome) is None,
        task.data if isinstance(task, Detector) else None,
        {name: head.score for name, head in owners.items()},
        {name: built_in[head] for name, head in owners.items() if head in built_in},
    )


def intervals(trained: Trained, outcome: Outcome, count: int) -> dict[str, Any]:
    """The 95% intervals of the `outcome` of the `trained` task, from `count` resamples, for `eval --interval`."""
    scored = as_scored(trained, outcome, "The model")
    found = bootstrap.resampled(scored, scored.metric, count)
    size = len(scored.records)
    ends = {name: list(bootstrap.interval(values, size, scored.scores[name])) for name, values in found.items()}
    return {"metric": scored.metric, "interval": ends[scored.metric], "intervals": ends}


def _weighted(head: Head, records: list[Record]) -> WeightedScores | None:
    if type(head).score is Box3d.score:
        return WeightedKitti(records, head._reported)
    if isinstance(head, Interactions) and type(head).score is Interactions.score:
        return WeightedTriplets(records, head.trained)
    return None


def _kind(trained: Trained) -> tuple[Literal["boxes", "classes", "other"], Callable[[str], Pixels] | None]:
    task = trained.task
    if isinstance(task, Detector):
        return "boxes", lambda name: task.splits.source.pixels(name)
    if isinstance(task, Classify):
        return "classes", lambda name: read_image(task.data.root / name)
    return "other", None


def _samples(trained: Trained, split: Split) -> dict[str, Any]:
    keys = sample_keys(trained.task, split, trained.config)
    return {
        "keys": None if keys is None else keys.tobytes(),
        "fingerprint": fingerprint(trained.task, split, trained.config)["digest"],
        "content": digest([split.dataset[index] for index in evaluated_samples(split.size, PROBED)]),
    }
