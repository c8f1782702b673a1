"""Each example learns, and keeps the promises. benchmarks/examples.py checks them in fresh processes too."""

import json
import shutil
from pathlib import Path

import pytest
from test_docs import CHECKOUT, blocks

pytestmark = pytest.mark.slow

LEARNT = {  # the run's length here, and a score that an untrained model is far from
    "digits": ("train/steps=100", 0.85),
    "gan": ("train/steps=400", 1.0),
    "mean_teacher": ("train/steps=200", 0.7),
    "distillation": ("train/steps=100", 0.8),
    "contrastive": ("train/epochs=5", 0.8),
    "language_model": ("train/steps=60", 3.2),
    "segmentation": ("train/epochs=3", 0.5),
    "stereo": ("train/steps=200", 0.3),
    "detector": ("train/steps=120", 0.1),
}
GATHERING = [
    ({}, "note", "other random numbers enter contrast"),
    ({"distort(pixels)": "pixels", "self.embed([view])": "self.embed([view - view.mean(0)])"}, "failed", "is split"),
]


@pytest.fixture(scope="module")
def examples(module_project):
    shutil.copytree(CHECKOUT / "examples", module_project.path, dirs_exist_ok=True)
    module_project("train", "-c", "digits.ini", "-m", *settings("digits"))
    return module_project


def settings(name):
    return (
        LEARNT[name][0],
        "tracking/mlflow=off",
        "log/images=off",
        *([f"task/texts={CHECKOUT}/docs"] if name == "language_model" else []),
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in CHECKOUT.glob("examples/*.ini")))
@pytest.mark.long
def test_an_example_learns_and_passes_the_check(examples, checked_in_process, name):
    arguments = "-c", f"{name}.ini", "-m", *settings(name)
    best = examples.json("train", *arguments)["best"]
    assert (best["value"] > LEARNT[name][1]) == (best["mode"] == "max"), best
    assert examples.json("check", *arguments)["ok"]


@pytest.mark.long
@pytest.mark.parametrize(("edits", "result", "why"), GATHERING)
def test_two_ranks_of_a_gathered_loss_may_differ_only_by_their_random_numbers(examples, edits, result, why):
    source = (examples.path / "contrastive.py").read_text()
    for old, new in edits.items():
        source = source.replace(old, new)
    (examples.path / f"gathers_{result}.py").write_text(source)
    arguments = "-c", "contrastive.ini", "-m", *settings("contrastive"), f"task/name=gathers_{result}.py:Contrastive"
    report = examples("check", *arguments, "--json", code=int(result == "failed"))
    (ranks,) = [finding for finding in json.loads(report.stdout)["checks"] if finding["name"] == "ranks"]
    assert ranks["result"] == result and why in ranks["message"]


def test_the_stereo_refiners_second_pass_lowers_the_error(examples):
    scores = examples.json("train", "-c", "stereo.ini", "-m", *settings("stereo"))["best"]["scores"]
    assert scores["error"] < 0.7 * scores["first_error"]


def test_the_detector_is_the_one_in_the_manual():
    listing = blocks(CHECKOUT / "docs/own-detector.md", "python")[0].partition("import torch\n")[2]
    assert Path(CHECKOUT, "examples/detector.py").read_text().endswith(listing)
