"""What a command asks to be trained."""

import logging
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from runner.config import secrets
from runner.config.keys import outside_the_id
from runner.config.merged import Config
from runner.config.settings import Settings, flatten, from_stored, overlay
from runner.config.values import as_text, describe_differences, differences, public_identity, stored
from runner.engine.checkpoint.transfer import WeightsFile
from runner.engine.job import Job, TaskAndData
from runner.engine.loading.fingerprints import Fingerprint
from runner.engine.loading.identities import Keys
from runner.engine.resolve import ResolvedConfig, resolve_config
from runner.errors import InputError
from runner.store.directory import RunDirectory
from runner.store.record import Record
from runner.store.run import Run
from runner.system.signals import StopRequest

log = logging.getLogger(__name__)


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


class Driver(Protocol):
    """Takes the place of the task's data sets and of the training loop, as `runner adapt` does with a stream."""

    @property
    def info(self) -> dict[str, Any]:
        """What the task's `describe` would return."""

    @property
    def fingerprint(self) -> Fingerprint:
        """That of the data."""

    @property
    def sample_keys(self) -> Keys | None:
        """What tells its samples from others, if anything does."""

    def open(self, resolved: ResolvedConfig) -> TaskAndData:
        """Build the task of the `resolved` config."""

    def train(self, job: Job, built: TaskAndData, stop: StopRequest) -> int:
        """Do the `job` with what was `built`, on one process. Returns the signal that `stop` caught, or 0."""


@dataclass(frozen=True)
class Request:
    """A config to train, with its run directory and, for a new finetune or fork, its source."""

    resolved: ResolvedConfig
    directory: RunDirectory
    source: Source | None = None
    driver: Driver | None = None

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
    return request_in(root, resolve_config(settings))


def request_in(root: Path, resolved: ResolvedConfig, source: Source | None = None) -> Request:
    """The request for the run under `root` that has the `resolved` config, and that starts from `source` if it is new.

    A link's key is part of the id, but is never stored. A config with such a link is therefore matched against the
    stored runs, so that it names the same run whether the link is whole or masked.
    """
    config = resolved.config
    directory = RunDirectory(root / config.id)
    if source:  # an earlier release stored the parent's links with their keys
        source = replace(source, inherited=source.inherited | {"config": stored(source.inherited["config"])})
    if secrets.is_masked(config.public_identity) and not directory.exists():
        beside = {Path(setting.origin).parent for setting in config.settings.values()}  # as with a run's config.yaml
        for path in (*sorted(root.glob("*/")), *sorted(beside)):
            with suppress(InputError):  # no run, or a damaged one
                record = RunDirectory(path).read()
                if found := request_for(RunDirectory(root / record.id), record, resolved):
                    return replace(found, source=source)
    with suppress(InputError):
        if config.secret_values and directory.exists():
            _warn_of_other_tokens(directory.read(), config)
    return Request(resolved, directory, source)


def request_for(directory: RunDirectory, record: Record, resolved: ResolvedConfig) -> Request | None:
    """The request to train the run of `record` in `directory`, or None if the `resolved` config is another run's."""
    config = resolved.config
    if config.id != record.id and config.public_identity != public_identity(record.identity):
        return None
    return Request(replace(resolved, config=replace(config, known_id=record.id)), directory)


def request_for_child(
    directory: RunDirectory, must_be_chosen: bool, layered: Callable[[dict[str, Any]], ResolvedConfig]
) -> Request | None:
    """The request to go on with the finetune or fork in `directory`, or None if the command means another run.

    `layered` lays the command's settings over what that run inherited. With `must_be_chosen`, only a run counts whose
    source the runner chose.
    """
    record = directory.read()
    source = record.source or {}
    if source.get("chosen") or not must_be_chosen:
        with suppress(InputError):  # the settings need not suit another run's task
            return request_for(directory, record, layered(source["inherited"]))
    return None


def _warn_of_other_tokens(record: Record, config: Config) -> None:
    before, now, hashed = flatten(record.config), flatten(config.values), flatten(config.identity)
    for key in flatten(config.secret_values):
        if key in hashed and secrets.sealed(before.get(key)) not in (now[key], secrets.sealed(hashed[key])):
            log.warning(
                "%s has another password or token than when run %s was last launched. The id leaves those out, so if "
                "the link now leads to other data, start another run with -m task/version=NEW.",
                key,
                record.id,
            )


def resumption(directory: RunDirectory, modifications: Settings) -> Request:
    """The request of `runner resume`: the run in `directory`, with `modifications` that must leave its id as it is."""
    record = directory.read()
    settings = from_stored(record.config, str(directory.config_file), record.bases)
    if record.tracking and record.config["tracking"]["mlflow"] is not None:
        settings = overlay(settings, from_stored({"tracking": {"mlflow": record.tracking}}, "the last launch", {}))
    resolved = resolve_config(overlay(settings, modifications))
    if request := request_for(directory, record, resolved):
        return request
    changed = differences(public_identity(record.identity), resolved.config.public_identity)
    if lengths := [key for key in modifications if key in ("train/epochs", "train/steps")]:
        given = shlex.join(f"{key}={'' if one.removes else as_text(one.value)}" for key, one in modifications.items())
        raise InputError(
            f"{lengths[0]} is part of the id, so `resume` cannot change it. To go on from the last checkpoint of "
            f"{record.id}, use `runner fork {record.id} -m {given}`."
        )
    if any(not outside_the_id(key, patience=True) for key in modifications):
        raise InputError(
            f"That would be another run than {record.id}: {describe_differences(changed)}. "
            f"`resume` changes only settings outside the id. `runner fork {record.id} -m ...` goes on from its "
            f"last checkpoint, and `runner train -c {directory.config_file} -m ...` starts anew."
        )
    raise InputError(
        f"The task's options changed since run {record.id} began: {describe_differences(changed)}. "
        "Declare a new option with runner.added(default), so that earlier runs keep their ids."
    )
