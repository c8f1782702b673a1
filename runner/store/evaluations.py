"""What `runner eval` leaves on a run. It takes no lock, so that it can never make a launch fail."""

import json
import re
from contextlib import suppress
from typing import Any

from runner.store.directory import RunDirectory
from runner.store.metrics import append_without_lock
from runner.system import atomic


def record(directory: RunDirectory, result: dict[str, Any], in_metrics_log: bool) -> None:
    """`result` holds `split`, `step` and `metrics`."""
    split, step = re.sub(r"\W+", "_", result["split"]), result["step"]
    atomic.write_json(directory.artifacts / "evaluations" / f"{split}-{step:08d}.json", result)
    if in_metrics_log:
        prefix = "train_set" if split == "train" else split  # train/… belongs to the steps
        scores = {f"{prefix}/{name}": value for name, value in result["metrics"].items() if value is not None}
        append_without_lock(directory.metrics_file, step, scores)


def recorded(directory: RunDirectory) -> list[dict[str, Any]]:
    results = []
    for path in sorted(directory.artifacts.glob("evaluations/*.json")):
        with suppress(OSError, ValueError):
            results.append(json.loads(path.read_bytes()))
    return results
