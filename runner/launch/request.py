"""What a command asks to be trained."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.keys import outside_the_id
from runner.config.merged import Config
from runner.config.settings import Settings, from_stored, overlay
from runner.config.values import describe_differences, differences
from runner.engine.checkpoint.transfer import WeightsFile
from runner.engine.resolve import ResolvedConfig, resolve_config
from runner.errors import InputError
from runner.store.directory import RunDirectory
from runner.store.run import Run


@dataclass(frozen=True)
class Source:
    """Where a new finetune or fork takes its weights from."""

    file: WeightsFile
    parent: str
    """A run's id, or the file's path."""
    inherited: dict[str, Any]
    """The `config` and `bases` that the command's own settings were laid over."""
    chosen: bool
    """Whether the runner chose it, as the best run or the newest checkpoint, because the command named none."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further entries for the record's `source`."""


@dataclass(frozen=True)
class Request:
    """A config to train, with its run directory and, for a new finetune or fork, its source."""

    resolved: ResolvedConfig
    directory: RunDirectory
    source: Source | None = None

    @property
    def config(self) -> Config:
        """The merged config."""
        return self.resolved.config


@dataclass(frozen=True)
class Outcome:
    """How a launch ended."""

    run: Run
    signal: int = 0
    """The number of the signal that paused it, or 0."""
    is_main: bool = True
    """False on the other ranks of a torchrun group, which leave the reporting to rank 0."""


def training(root: Path, settings: Settings) -> Request:
    """The request of `runner train`: the run that `settings` describe, under `root`."""
    resolved = resolve_config(settings)
    return Request(resolved, RunDirectory(root / resolved.config.id))


def resumption(directory: RunDirectory, modifications: Settings) -> Request:
    """The request of `runner resume`: the run in `directory`, with `modifications` that must leave its id as it is."""
    record = directory.read()
    stored = from_stored(record.config, str(directory.config_file), record.bases)
    if record.tracking and record.config["tracking"]["mlflow"] is not None:
        stored = overlay(stored, from_stored({"tracking": {"mlflow": record.tracking}}, "the last launch", {}))
    resolved = resolve_config(overlay(stored, modifications))
    if resolved.config.id == record.id:
        return Request(resolved, directory)
    changed = differences(record.identity, resolved.config.identity)
    if any(not outside_the_id(key, patience=True) for key in modifications):
        raise InputError(
            f"That would be another run than {record.id}: {describe_differences(changed)}. "
            f"`resume` changes only settings outside the id; use `runner train -c {directory.config_file} -m ...`."
        )
    raise InputError(
        f"The task's options changed since run {record.id} began: {describe_differences(changed)}. "
        "Declare a new option with runner.added(default), so that earlier runs keep their ids."
    )
