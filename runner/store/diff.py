"""Compare two runs, for `runner diff`."""

import difflib
import hashlib
from pathlib import Path
from typing import Any

from runner.config.values import differences
from runner.store import evaluations, provenance
from runner.store.directory import RunDirectory
from runner.store.record import Record


def compare_runs(a: RunDirectory, b: RunDirectory) -> dict[str, Any]:
    """Compare the config, code, packages, hardware, data and scores of the runs `a` and `b`.

    Under each heading, a name maps to its value in `a` and its value in `b`. Every score is listed. The other headings
    list only what differs.
    """
    first, second = a.read_with_edits(), b.read_with_edits()
    both = [(a, first), (b, second)]
    bests = [record.best and (record.best.data, record.best.metric) for _, record in both]
    scores = [_scores(*run) for run in both]
    return {
        "runs": [first.id, second.id],
        "config": differences(first.config, second.config),
        "code": _differing(*(_code(*run) for run in both)),
        "patch": _patch(a, b),
        "packages": _differing(*(_packages(*run) for run in both)),
        "hardware": _differing(*(_hardware(record) for _, record in both)),
        "data": _differing(first.fingerprints, second.fingerprints),
        "comparable": None not in bests and bests[0] == bests[1],
        "scores": {name: [found.get(name) for found in scores] for name in scores[0] | scores[1]},
    }


def _differing(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [first.get(key), second.get(key)] for key in first | second if first.get(key) != second.get(key)}


def _scores(directory: RunDirectory, record: Record) -> dict[str, float]:
    """The scores of the best weights, on every split that they were scored on."""
    if record.best is None:
        return {}
    found = {f"val/{name}": value for name, value in record.best.scores.items()}
    for result in evaluations.recorded(directory):
        if result["step"] == record.best.step and result["split"] != "val":
            found |= {f"{result['split']}/{name}": value for name, value in result["metrics"].items()}
    return found


def _code(directory: RunDirectory, record: Record) -> dict[str, Any]:
    git = (record.attempts[-1]["git"] if record.attempts else None) or {}
    diff = provenance.artifact_at_launch(directory, "git.diff", len(record.attempts)) if git.get("dirty") else None
    return {"commit": git.get("commit"), "uncommitted changes": diff and _summary(diff), **record.code}


def _summary(diff: Path) -> str:
    content = diff.read_bytes()
    return f"{content.count(b'diff --git ')} file(s), {hashlib.sha256(content).hexdigest()[:8]}"


def _patch(a: RunDirectory, b: RunDirectory) -> str:
    """A unified diff of the two runs' source files. It is empty if only one of them has any."""
    first, second = ({name: file.source for name, file in provenance.sources(run).items()} for run in (a, b))
    return "".join(
        f"{line}\n"
        for name in (first | second if first and second else ())
        for line in difflib.unified_diff(
            first.get(name, "").splitlines(),
            second.get(name, "").splitlines(),
            f"{a.path.name}/{name}",
            f"{b.path.name}/{name}",
            lineterm="",
        )
    )


def _packages(directory: RunDirectory, record: Record) -> dict[str, str]:
    listing = provenance.artifact_at_launch(directory, "packages.txt", len(record.attempts))
    lines = listing.read_text(errors="replace").splitlines() if listing else []
    python = {"python": record.attempts[-1]["python"]} if record.attempts else {}
    return python | dict(line.partition("==")[::2] for line in lines)


def _hardware(record: Record) -> dict[str, Any]:
    if not record.attempts:
        return {}
    attempt = record.attempts[-1]
    machine = {key: attempt["hardware"][key] for key in ("device", "gpus")}
    return machine | {"precision": record.precision, "processes": attempt["processes"], "threads": attempt["threads"]}
