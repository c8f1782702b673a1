"""Short runs of a config in a scratch folder, each with some settings changed."""

import logging
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner import logs
from runner.config.intervals import Interval
from runner.config.layers import read_dict
from runner.config.settings import Settings, overlay
from runner.engine.checkpoint.format import State, load_checkpoint
from runner.errors import RunFailedError
from runner.launch.launcher import launch
from runner.launch.options import Options
from runner.launch.request import training
from runner.store.directory import RunDirectory
from runner.store.run import Run
from runner.system import failures, signals
from runner.system.processes import python_command


@dataclass(frozen=True)
class Trial:
    """A run that has paused or finished."""

    run: Run
    state: State
    """Its last checkpoint."""
    scores: dict[tuple[int, str], float]
    """Its validation scores, by step and name."""

    @classmethod
    def read(cls, root: Path) -> "Trial":
        """Read the one run under `root`."""
        (record,) = root.glob("*/run.json")
        run = Run.read(RunDirectory(record.parent))
        assert run.checkpoint
        scores = {(int(row["step"]), k): v for row in run.metrics() for k, v in row.items() if k.startswith("val/")}
        return cls(run, load_checkpoint(run.checkpoint, verify=False), scores)


@dataclass(frozen=True)
class Trials:
    """Trains the config of `settings`, each time in a new root inside `scratch`."""

    scratch: Path
    settings: Settings
    fresh: bool = False
    """Whether each launch gets a process of its own."""

    def changed(self, values: Mapping[str, Any], without: tuple[str, ...] = ()) -> "Trials":
        """The same with these `values` by `section/key`, and `without` the settings whose keys start so."""
        kept = {key: setting for key, setting in self.settings.items() if not key.startswith(without)}
        return replace(self, settings=overlay(kept, read_dict(values, "runner check")))

    def train(self, steps: int, after: Trial | None = None, warns: bool = False) -> Trial:
        """Train up to this many `steps`: a new run, or that of an earlier trial `after` its pause.

        Only if it `warns` are the run's warnings shown, since they are the same for each trial.
        """
        root = after.run.dir.parent if after else Path(tempfile.mkdtemp(dir=self.scratch))
        options = Options(until=Interval(steps, "step"), logging=logs.Logging(quiet=True))
        if self.fresh:
            self._launch_fresh(root, options)
        else:
            with logs.muted(logging.INFO if warns else logging.WARNING):
                signals.pass_on(launch(lambda: training(root, self.settings), options).signal)
        return Trial.read(root)

    def _launch_fresh(self, root: Path, options: Options) -> None:
        handed = pickle.dumps(sys.path) + pickle.dumps((root, self.settings, options))
        failures.forget(root)
        command = python_command("runner.promises.trial_main")
        done = subprocess.run(command, input=handed, stdout=subprocess.DEVNULL, check=False)
        signals.pass_on(max(done.returncode - 128, 0))
        if done.returncode:
            raise failures.first_reported(root) or RunFailedError(f"The process ended with {done.returncode}.")
