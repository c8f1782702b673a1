"""A sweep's runs, and how far each has got. All of it is read from their directories: a sweep has no state."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.config.intervals import Interval
from runner.config.settings import Setting, Settings
from runner.config.values import digest
from runner.engine.timeline import Timeline
from runner.errors import InputError
from runner.launch import preflight
from runner.launch.options import Options
from runner.launch.request import Request, training
from runner.store.directory import RunDirectory
from runner.store.metrics import latest_value
from runner.store.record import Record
from runner.store.tags import save_edit
from runner.sweep import grid


@dataclass(frozen=True)
class Trial:
    """A point of the grid, as a run."""

    values: dict[str, str]
    settings: Settings
    request: Request

    @property
    def directory(self) -> RunDirectory:
        return self.request.directory

    def record(self) -> Record | None:
        with suppress(InputError):  # it does not exist, or its launch will say what is wrong with it
            return self.directory.read()
        return None

    def needs_training(self, until: Interval | None) -> bool:
        record = self.record()
        if record is None or record.status != "paused":
            return record is None or record.status != "finished"
        if not (until and until.unit != "second" and record.fingerprints):
            return True
        return record.step < Timeline.of(self.request.config.train, record.fingerprints["train"]["samples"]).steps(
            until
        )

    def latest_loss(self) -> tuple[int, float] | None:
        return latest_value(self.directory.metrics_file, "train/loss")


@dataclass(frozen=True)
class Plan:
    name: str
    trials: list[Trial]
    modules: set[str]
    """Those that were loaded before the task's."""

    @classmethod
    def of(cls, root: Path, settings: Settings, axes: grid.Axes) -> "Plan":
        """Every point's config is checked first. Points that hash alike are one run."""
        modules, name = set(sys.modules), None
        trials: dict[str, Trial] = {}
        for point in grid.points(settings, axes):
            try:
                name = name or grid.name_for(settings, axes, training(root, point.settings).resolved.config.identity)
                own = point.settings | {"run/sweep": Setting(name, "the sweep")}
                request = training(root, own)
            except InputError as error:
                error.add_note(f"That is at {describe(point.values)}; nothing was started.")
                raise
            trials.setdefault(request.config.id, Trial(point.values, own, request))
        return cls(str(name), list(trials.values()), modules)

    def changed(self, options: Options) -> list[Trial]:
        """The runs whose data or code has changed since, if that is accepted. Otherwise it is refused, as by `train`.

        Without this, a sweep would rank old results beside new ones. Runs that began alike are checked once.
        """
        verdicts: dict[str, bool] = {}
        found = []
        for trial in () if options.delete else self.trials:
            if (record := trial.record()) and record.checkpoint:
                config = trial.request.config
                alike = digest(
                    [record.code, record.fingerprints, [config.identity.get(s) for s in ("task", *config.own)]]
                )
                if alike not in verdicts:
                    checked = preflight.check(trial.request, options, record, None, self.modules, elsewhere=True)
                    verdicts[alike] = bool(checked.accepted)
                found += [trial] if verdicts[alike] else []
        return found

    def add_to_sweep(self, trials: Sequence[Trial]) -> None:
        """Runs that were trained before the sweep join it, unless they belong to another."""
        for trial in trials:
            if (record := trial.record()) and not trial.directory.read_with_edits().config["run"].get("sweep"):
                save_edit(trial.directory.tags_file, record.config["run"], {"sweep": self.name})


def describe(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
