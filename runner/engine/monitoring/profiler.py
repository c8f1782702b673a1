"""`--profile`: a trace of some steps, and a verdict on whether data or compute is the limit."""

import logging
import os
import sys
import warnings
from pathlib import Path

from torch.profiler import profile

from runner.engine.devices import Placement
from runner.engine.monitoring.progress import StepTime, Throughput
from runner.system import atomic
from runner.system.machine import usable_cores

log = logging.getLogger(__name__)

WARMING, TIMED, TRACED = 10, 30, 10  # steps, in this order; tracing slows them, so others are timed
LIMITING = 0.25  # the share of a step's time spent waiting for data from which data is called the limit


class Profiler:
    """Times and traces the first steps of a launch.

    Args:
        folder: Gets summary.txt and trace.json.
        steps: The steps at which the launch begins and ends.
        placement: The device and the workers, for the advice.
        quiet: The console shows no INFO lines, so the verdict is printed instead.
    """

    def __init__(self, folder: Path, steps: tuple[int, float], placement: Placement, quiet: bool) -> None:
        self.folder, self.placement, self.quiet = folder, placement, quiet
        first, end = steps
        shrink = min(max(end - first, 0) / (WARMING + TIMED + TRACED), 1)  # for a launch of fewer steps
        self._marks = [first + max(int(n * shrink), 1) for n in (WARMING, WARMING + TIMED, WARMING + TIMED + TRACED)]
        self._throughput = Throughput()
        self._tracer: profile | None = None
        self._reported = False

    def after_step(self, step: int, step_time: StepTime) -> None:
        """Note that `step` steps are done, the last in `step_time`, and start or stop the trace if it is time to."""
        warm, timed, traced = self._marks
        if warm < step <= timed:
            self._throughput.add(step_time)
        if step == timed < traced:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it announces itself, and calls a missing GPU an error
            self._tracer = profile(record_shapes=True, acc_events=True)
            self._tracer.start()
        elif step == traced:
            self.close()

    def close(self) -> None:
        """Stop the trace, and write and log the verdict. A second call does nothing."""
        if self._reported:
            return
        self._reported = True
        if self._tracer:
            self._tracer.stop()
        if not (self._tracer and self._throughput.steps):
            log.warning("This launch took too few steps to be profiled.")
            return
        verdict, by = self._verdict(), "device" if self.placement.kind == "cuda" else "cpu"
        with warnings.catch_warnings(action="ignore"):
            operations = self._tracer.key_averages().table(f"self_{by}_time_total", 25)
        atomic.write_text(self.folder / "summary.txt", f"{verdict}\n\n{operations}")
        self._tracer.export_chrome_trace(str(self.folder / "trace.json"))
        log.info(text := f"{verdict} The trace and the costliest operations are in {self.folder}")
        if self.quiet:  # it was asked for
            print(text, file=sys.stderr)

    def _verdict(self) -> str:
        speed, workers = self._throughput.metrics(), self.placement.workers
        data, compute = speed["time/data"], speed["time/compute"]
        share = data / (data + compute)
        found = (
            f"a step waits {data * 1000:.3g} ms for data ({share:.0%}) and computes for {compute * 1000:.3g} ms "
            f"(the mean of {self._throughput.steps})."
        )
        if share < LIMITING:
            return f"Compute is the limit: {found}"
        spare = usable_cores() // self.placement.processes > workers + 1
        remedy = f"Raise system/workers from {workers}" if spare else "Get more cores"
        return f"Data is the limit: {found} {remedy}, or make samples cheaper to load or to cache."
