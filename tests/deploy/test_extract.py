"""`runner extract`."""

from pathlib import Path

import numpy as np
import pytest
from toys import points

import runner


@pytest.mark.slow
def test_extract_gives_each_sample_once_in_order(project):
    run = project.train()
    expected = runner.load(run["id"]).backbone(points("test", 21)[0]).detach().numpy()
    project("extract", run["id"], "--split", "test", "-o", "one.npy")
    assert np.load("one.npy") == pytest.approx(expected, abs=1e-6)
    result = project.json("extract", run["id"], "--split", "test", "-o", "out/two.bin", "-m", "system/processes=2")
    assert np.array_equal(np.fromfile("out/two.bin", "<f4").reshape(result["shape"]), np.load("one.npy"))
    assert Path(result["names"]).read_text().splitlines() == [f"test {index}" for index in range(21)]
    assert ".npy or .bin" in project.refuses("extract", run["id"], "-o", "a.txt")
    project("extract", run["id"], "-o", "one.npy", code=1, TOY_FAULT="sample:20:raise")
    assert np.load("one.npy").shape == (21, 16)
