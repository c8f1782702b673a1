"""Check that a batch gives the same gradient, within rounding, when it is accumulated or shared by two ranks."""

import functools
from dataclasses import dataclass

from runner.engine.devices import usable_gpus
from runner.engine.job import TaskAndData
from runner.engine.resolve import resolve_config
from runner.errors import abridge
from runner.promises import differences
from runner.promises.learning import Observations
from runner.promises.report import Finding, Result, guarded
from runner.promises.subject import Subject, with_batch_divided
from runner.promises.terms import Kind, Terms
from runner.promises.trials import Trial, Trials
from runner.tasks.detector import Detector

ROUNDING = {"cpu": 1e-3, "cuda": 2e-2, "mps": 2e-2}  # a GPU's convolutions keep ten bits of a float32

# Adam would turn a rounding error near 0 into a whole step. At a rate of 0, momentum only adds up the gradients.
_SUMMING = {"optim/name": "sgd", "optim/lr": 0, "optim/momentum": 0.9, "train/precision": "fp32", "train/accumulate": 1}
_BATCHNORM_BUFFERS = "running_mean", "running_var", "num_batches_tracked"
_FAULTS: dict[Kind, str] = {
    "sum": "The loss term {} is no mean: it grows with the batch. Divide it by the number of samples in the batch.",
    "other": "The loss term {} is no mean over the samples. Compute it for each sample and average that. If it must "
    "compare samples, give it the whole batch with runner.all_gather.",
}


@dataclass(frozen=True)
class Splitting:
    """Compares split batches of the `subject` with whole ones. What was `observed` helps to explain a difference."""

    subject: Subject
    observed: Observations

    def findings(self) -> list[Finding]:
        """Make the checks."""
        if self.subject.built.config.train.batch_size < 2:
            return [Finding(name, "note", "A batch of one sample is never split.") for name in ("accumulate", "ranks")]
        return [guarded("accumulate", self._accumulate), guarded("ranks", self._ranks)]

    def _accumulate(self) -> Finding:
        if self.observed.gathers:
            return Finding("accumulate", "note", "The task calls runner.all_gather, so it cannot be accumulated.")
        trial = self._trials.changed({"train/accumulate": 2}).train(self.subject.pause)
        return self._compare("accumulate", "Two micro-batches", trial)

    def _ranks(self) -> Finding:
        if not self.subject.can_be_fresh:
            return Finding("ranks", "note", "Other processes cannot import a class from __main__. Move it to a file.")
        trial = self._trials.changed({"system/processes": 2}).train(self.subject.pause)
        if trial.state.get("stream", {}).get("layout", [False])[-1]:
            why = "It trains on two ranks. The stream divides itself among them, so its order depends on their number."
            return Finding("ranks", "note", why)
        return self._compare("ranks", "Two ranks", trial)

    def _compare(self, name: str, how: str, trial: Trial) -> Finding:
        apart = differences.in_gradients(self._whole, trial)
        if apart <= ROUNDING[self._device]:
            return Finding(name, "passed", f"{how} give the gradient of one, within {max(apart, 1e-9):.0e}.")
        result, why = self._explanation
        return Finding(name, result, f"{how} give a gradient that is {100 * apart:.2g}% off. {why}")

    @functools.cached_property
    def _device(self) -> str:
        return "cuda" if self.subject.placement.kind == "cuda" and len(usable_gpus()) > 1 else "cpu"

    @functools.cached_property
    def _trials(self) -> Trials:
        subject = self.subject
        trials = with_batch_divided(subject.trials, subject.built, subject.built.config.train.accumulate)
        groups = {
            key: one for key, one in trials.settings.items() if key.startswith("optim.") and key.endswith("/match")
        }
        trials = trials.changed(
            _SUMMING | {"system/device": self._device, "log/images": "off"}, ("optim", "schedule", "train/clip")
        )
        return Trials(trials.scratch, trials.settings | groups)

    @functools.cached_property
    def _whole(self) -> Trial:
        return self._trials.train(self.subject.pause)

    @functools.cached_property
    def _explanation(self) -> tuple[Result, str]:
        built = TaskAndData.of(resolve_config(self._trials.settings), self.subject.info)
        built.load_pretrained()
        terms = Terms(built, self.subject.placement.device(0))
        by_kind: dict[Kind, list[str]] = {}
        # A loss of gathered samples need not be a mean over them, but each rank still draws its own random numbers.
        kinds: dict[str, Kind] = dict.fromkeys(terms.random(), "random") if self.observed.gathers else terms.kinds()
        for name, kind in kinds.items():
            # Detectors divide by all sorts of counts and soft weights of their objects.
            is_excused = kind == "other" and isinstance(built.task, Detector)
            by_kind.setdefault("per object" if is_excused else kind, []).append(name)
        if faults := [text.format(abridge(by_kind[kind])) for kind, text in _FAULTS.items() if kind in by_kind]:
            return "failed", " ".join(faults)
        running = [name for name in self.observed.running if not name.endswith(_BATCHNORM_BUFFERS)]
        expected = {
            "BatchNorm sees one micro-batch at a time": terms.has_batchnorm,
            "dropout draws other masks": terms.has_dropout,
            f"other random numbers enter {abridge(by_kind.get('random', ()))}": "random" in by_kind,
            f"{abridge(by_kind.get('per object', ()))} is a mean over objects": "per object" in by_kind,
        }
        reasons = [reason for reason, holds in expected.items() if holds]
        if "stateful" in by_kind:
            reasons, running = [], []
        if running and not reasons:
            reasons = [f"{abridge(running, 3)} follows the samples of one micro-batch at a time"]
        if reasons:
            return "note", f"That is expected: {'; '.join(reasons)}."
        if self.observed.unsaved:
            return (
                "failed",
                f"The loss may depend on {abridge(self.observed.unsaved)}, which each call of forward changes.",
            )
        return "failed", (
            "The loss depends on how its batch is split. Look for statistics over the batch, a use of the rank, or a "
            "collective that passes no gradient, which runner.all_gather does."
        )
