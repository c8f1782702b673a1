"""What the timing benchmarks share: contenders take turns, and the medians are printed with their ratios."""

import compileall
import importlib.util
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNNER = [str(Path(sys.executable).with_name("runner"))]
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
compileall.compile_dir(Path(importlib.util.find_spec("runner").origin).parent, quiet=2)  # as installing it does


def interleaved(contenders, rounds):
    """By name, the median of what each function returns. Each round starts with another, so drift hits all alike."""
    names, found = list(contenders), {name: [] for name in contenders}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            found[name].append(contenders[name]())
    return found


def report(title, found, unit, scale=1.0):
    """The first contender is the measure of the others, round by round. Returns the medians."""
    medians = {name: statistics.median(values) for name, values in found.items()}
    base = next(iter(found.values()))
    print(f"\n{title}")
    for name, values in found.items():
        paired = zip(values, base if len(base) == len(values) else [statistics.median(base)] * len(values), strict=True)
        ratio = statistics.median(value / measure for value, measure in paired)
        spread = f"{min(values) * scale:.4g} to {max(values) * scale:.4g}, n={len(values)}"
        print(
            f"  {name:<44}{medians[name] * scale:>10.4g} {unit:<10}{ratio:>8.3f}x   ({spread})",
            flush=True,
        )
    return medians


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def seconds(*command, **options):
    began = time.perf_counter()
    run(*command, **options)
    return time.perf_counter() - began


def peak_megabytes(*command, **options):
    """Of the largest single process: the command's own, or one that it started."""
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"  # noqa: E501
    return int(run(sys.executable, "-c", code, *command, **options)) * 1024 / 1e6


def machine():
    models = [
        line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    model = models[0] if models else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {model}, Python {platform.python_version()}"
