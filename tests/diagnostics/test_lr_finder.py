"""`runner lr-find`."""

import numpy as np
import pytest
from checks import curve, snapshot
from PIL import Image


@pytest.mark.slow
def test_lr_find_suggests_a_rate_that_learns_and_touches_no_run(project):
    settings = ["optim/name=sgd", "train/batch_size=50"]
    paused = project.train(*settings, flags=["--until", "3 steps"])
    before = snapshot(project.root)
    found = project.json("lr-find", "-m", *settings, "--max-lr", "1e4")
    assert snapshot(project.root) == before
    assert found["diverged"]
    assert len(found["rates"]) == len(found["smoothed"]) < 100
    assert np.diff(np.log(found["rates"])) == pytest.approx(np.log(1e10) / 99)
    assert found["losses"][0] == curve(paused, "train/loss")[1]
    assert Image.open(found["plot"]).size == (700, 450)
    final = [
        curve(project.train(*settings, f"optim/lr={found['suggestion'] * k}"), "train/loss")[12] for k in (0.01, 1, 300)
    ]
    assert final[1] < min(final[0], final[2])
    assert "--min-lr" in project.refuses("lr-find", "--min-lr", "20")
