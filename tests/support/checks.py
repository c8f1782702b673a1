"""What the tests and the fault campaign read from a run, and what must hold of it."""

import json
import time
from collections import Counter
from pathlib import Path

import torch
from PIL import Image


def load(path):
    return torch.load(path, weights_only=True)


def weights(run):
    return load(run["checkpoint"])["model"]


def record(run):
    return json.loads(Path(run["dir"], "run.json").read_text())


def metrics_log(run):
    """Every (metric, step, value), in the order written."""
    lines = [json.loads(line) for line in Path(run["dir"], "metrics.jsonl").read_text().splitlines()]
    return [(key, line["step"], float(value)) for line in lines for key, value in line.items() if "/" in key]


def curve(run, metric):
    return {step: value for key, step, value in metrics_log(run) if key == metric}


def traced(path):
    """The sample indices of each step."""
    steps = {}
    for line in Path(path).read_text().splitlines():
        step, *indices = map(int, line.split())
        steps.setdefault(step, []).extend(indices)
    return [steps[step] for step in sorted(steps)]


def only_run(project):
    (run,) = project.json("ls")
    return run


def calls(run, file="tally"):
    """What the toy callback noted."""
    return json.loads(Path(run["dir"], file).read_text())


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_same_run(actual, expected):
    """Bit for bit: the last and the best weights, and each metric of each step, once."""
    assert (actual["status"], actual["step"]) == ("finished", expected["step"])
    assert_identical(weights(actual), weights(expected))
    best = load(actual["best"]["path"])
    assert_identical(best["model"], load(expected["best"]["path"])["model"])
    assert best["scores"] == actual["best"]["scores"] == record(actual)["best"]["scores"] == expected["best"]["scores"]
    assert best["step"] == actual["best"]["step"] == expected["best"]["step"]
    assert max(Counter(point[:2] for point in metrics_log(actual)).values()) == 1
    timeless = [
        sorted(point for point in metrics_log(run) if not point[0].startswith(("time/", "system/")))
        for run in (actual, expected)
    ]
    assert timeless[0] == timeless[1]


def mlflow_client(where):
    """Of a root's own store, or of a URI."""
    from mlflow import MlflowClient

    return MlflowClient(where if isinstance(where, str) else f"sqlite:///{where}/mlflow/mlflow.db")


def assert_mirrored(run, client, status="FINISHED"):
    """MLflow has one run for it, with exactly the points of the metrics log and the same best weights."""
    from runner.store.mlflow.fields import key_for

    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (copy,) = client.search_runs(experiments, f"tags.`runner.id` = '{run['id']}'")
    run_id = copy.info.run_id
    assert (run_id, copy.info.status) == (run["mlflow_run_id"], status)
    points = [(key, p.step, p.value) for key in copy.data.metrics for p in client.get_metric_history(run_id, key)]
    assert sorted(points) == sorted((key_for(key), step, value) for key, step, value in metrics_log(run))
    assert float(copy.data.tags["runner.best.value"]) == run["best"]["value"]
    assert Path(client.download_artifacts(run_id, "best.pt")).read_bytes() == Path(run["best"]["path"]).read_bytes()
    thumbnails = [file for file in client.list_artifacts(run_id, "images") if file.path.endswith(".webp")]
    assert len(thumbnails) == len(list(Path(run["dir"]).glob("artifacts/images/*/*.png")))
    return copy


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def images_of(run):
    """The pixels of each image that the run has logged."""
    folder = Path(run["dir"], "artifacts/images")
    return {str(path.relative_to(folder)): Image.open(path).tobytes() for path in folder.glob("*/*.png")}
