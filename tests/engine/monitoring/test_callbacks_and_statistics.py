"""Callbacks, histograms and the machine's metrics."""

from pathlib import Path

import numpy as np
import pytest
from checks import assert_same_run, calls, curve, metrics_log, weights
from PIL import Image


@pytest.mark.slow
def test_callbacks_observe_at_their_own_intervals_and_change_nothing(project):
    noisy = ["task/dropout=0.3", "task/norm=true"]
    plain = project.train(*noisy, flags=["--root", "plain"])
    Path("watch.py").write_text("from my_toys import Tally\nclass Mine(Tally): pass")
    Path("my_toys.py").write_text(Path("toys.py").read_text())
    both = ["callbacks/a=toys.py:Tally", "callbacks/b=watch.py:Mine", "callbacks.b/every=1 epoch", "callbacks.b/file=b"]
    project.train(*noisy, *both, flags=["--until", "6 steps"])
    Path("watch.py").write_text(Path("watch.py").read_text() + "\nEDITED = True")
    run = project.json("resume", plain["id"])
    assert_same_run(run, plain)
    loss, score = curve(run, "train/loss"), curve(run, "val/accuracy")
    expected = [("eval", 4), ("step", 5), ("epoch", 7), ("eval", 8), ("step", 10), ("eval", 12)]
    assert calls(run) == [[kind, step, (score if kind == "eval" else loss)[step]] for kind, step in expected]
    assert [step for kind, step, _ in calls(run, "b") if kind == "step"] == [7]


def test_norms_histograms_and_system_metrics(project):
    run = project.train("log/parameters=head", "train/clip=0.001", "log/system=5 steps")
    assert curve(run, "weights/head.weight")[12] == pytest.approx(weights(run)["head.weight"].norm().item())
    assert 0 < curve(run, "gradients/head.weight")[7] <= 0.001
    assert {key for key, _, _ in metrics_log(run) if key.startswith("weights/")} == {
        "weights/head.weight",
        "weights/head.bias",
    }
    assert np.asarray(Image.open(Path(run["dir"], "artifacts/images/histograms_gradients/00000007.png"))).std() > 10
    assert list(curve(run, "system/cpu_utilization_percentage")) == [5, 10, 12]
    assert curve(run, "system/process_memory_megabytes")[12] > 50
