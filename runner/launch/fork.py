"""Turn `runner fork`'s arguments into a request: choose the checkpoint, and lay the settings over its config."""

from functools import partial
from pathlib import Path
from typing import Any

from runner.config.settings import Setting, Settings, from_stored, overlay
from runner.engine.checkpoint.transfer import WeightsFile
from runner.engine.resolve import ResolvedConfig, resolve_config
from runner.engine.trained import weights_path
from runner.errors import InputError
from runner.launch.finetune import superseded
from runner.launch.request import Request, Source, request_for_child, request_in
from runner.store import lock
from runner.store.directory import RunDirectory
from runner.store.index import queries
from runner.store.index.filters import Filter
from runner.store.record import Record

_THE_PARENTS_OWN = ("run/name", "run/tags", "run/note", "run/sweep", "finetune/", "fork/")


def forking(root: Path, reference: str, at: str | None, settings: Settings) -> Request:
    """The request of `runner fork`, from the run `reference` under `root`, with `settings` laid over its config.

    `at` is a checkpoint's step, `best`, or `last` or None for the newest.
    """
    parent = queries.find(root, reference)
    record = parent.read()
    if record.is_adaptation:
        raise InputError(f"Run {record.id} adapted to a stream, and has no training to fork. Use `runner finetune`.")
    step = _step(record, at)
    if child := _existing_child(root, record.id, step, settings):
        return child
    if lock.is_held(parent.path) and step is None:
        raise InputError(f"Run {record.id} is still training, so its last step is moving. Choose one with --at.")
    file = WeightsFile.read(weights_path(parent, "last" if step is None else step, for_fork=True))
    assert file.own
    inherited = {"config": record.config, "bases": record.bases}
    resolved = _layered(inherited, settings, file.digest(), file.own["step"])
    details = {
        "samples": record.fingerprints["train"]["samples"],
        "data": record.fingerprints["train"]["digest"],
        "finetuned": record.is_finetuned,
        "code": record.code,
    }
    return request_in(root, resolved, Source(file, record.id, inherited, step is None, details))


def _step(record: Record, at: str | None) -> int | None:
    if at == "best" and record.best:
        return record.best.step
    if at not in (None, "last") and not str(at).isdecimal():
        raise InputError(f"--at {at}: write a checkpoint's step, last, or best if run {record.id} has been scored.")
    return None if at in (None, "last") else int(str(at))


def _layered(inherited: dict[str, Any], settings: Settings, digest: str, step: int) -> ResolvedConfig:
    stored = from_stored(inherited["config"], "the parent", inherited["bases"], inherited=True)
    dropped = superseded(stored, settings)
    kept = {key: setting for key, setting in stored.items() if not (key in dropped or key.startswith(_THE_PARENTS_OWN))}
    own = {"fork/source": Setting(digest, "the parent"), "fork/step": Setting(step, "the parent")}
    return resolve_config(overlay(kept, settings, own))


def _existing_child(root: Path, parent: str, step: int | None, settings: Settings) -> Request | None:
    """The fork that these arguments began, although the parent has trained on, or its checkpoint has been pruned."""
    for run in queries.list_runs(root, Filter(parent=parent)):
        fork = run.config.get("fork")
        if not fork or step not in (None, fork["step"]) or (step is None and run.status == "finished"):
            continue
        if step is not None and RunDirectory(root / parent).checkpoint_file(step).exists():
            continue  # the checkpoint itself says which child is meant
        layered = partial(_layered, settings=settings, digest=fork["source"], step=fork["step"])
        if request := request_for_child(RunDirectory(run.dir), step is None, layered):
            return request
    return None
