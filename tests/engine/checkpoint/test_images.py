"""Images are drawn in a process of their own while training goes on, and none is lost."""

import os
import shutil
import signal
import threading
from pathlib import Path

import loops
import psutil
import pytest
from checks import assert_same_run, images_of, only_run, wait_until

from runner.engine.checkpoint import images
from runner.engine.step import TrainStep

PAINTER = """
import functools, logging, os
from PIL import Image
import runner, toys

def paint(step, shade):
    toys.fault("paint", step)
    logging.getLogger("painter").warning("Step %d was painted by %d.", step, os.getpid())
    return Image.new("L", (4, 4), shade)

class Painter(toys.Toy):
    @runner.draws_later
    def draw(self, batch):
        shade = int(1000 * self.head.weight.abs().sum()) % 256
        return {"shade": functools.partial(paint, self.progress.step, shade), "ready": Image.new("L", (2, 2))}

class Framer(Painter):
    def draw(self, batch):
        return {name: image.resize((9, 9)) for name, image in super().draw(batch).items()}

def chart(counts):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2, 1), dpi=50)
    figure.subplots().plot(counts)
    return figure if counts else counts

class Charter(toys.Toy):
    @runner.draws_later
    def draw_scores(self, records):
        return {"curve": functools.partial(chart, [] if "EMPTY" in os.environ else [1, len(records)])}

class Closure(toys.Toy):
    @runner.draws_later
    def draw(self, batch):
        return {"shade": functools.partial(lambda: Image.new("L", (4, 4)))}
"""
SETTINGS = ["task/name=painter.py:Painter", "log/images=4 steps", "eval/every=4 steps", "data/noise=0.1"]


@pytest.fixture(autouse=True)
def painter(project):
    Path("painter.py").write_text(PAINTER)


def test_training_goes_on_while_an_image_is_drawn_and_its_checkpoint_waits(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(images.ImageWriter, "_start", lambda self: False)
        expected = project.train(*SETTINGS, flags=["--root", "at once"])
    flag, take, seen = Path("flag").resolve(), TrainStep.__call__, []

    def step(self, micro_batches, number):
        if number == 7:
            wait_until(flag.exists)
            seen.extend(project.root.glob("*/checkpoints/*.pt"))
            flag.unlink()
        return take(self, micro_batches, number)

    monkeypatch.setattr(TrainStep, "__call__", step)
    before = set(psutil.Process().children())
    run = project.train(*SETTINGS, TOY_FAULT="paint:4:wait", TOY_FLAG=str(flag))
    assert seen == []
    assert_same_run(run, expected)
    assert (images_of(run), len(images_of(run))) == (images_of(expected), 8)
    log = Path(run["dir"], "train.log").read_text()
    assert [step for step in (0, 4, 8, 12) if f"Step {step} was painted by {os.getpid()}." in log] == [0, 12]
    assert "Step 8 was painted" in log
    assert set(psutil.Process().children()) <= before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("images")]


def test_charts_that_wait_for_an_evaluation_survive_a_pause(project):
    shutil.copy(loops.__file__, ".")
    settings = ["task/name=loops.py:Painted", "log/images=5 steps", "eval/every=4 steps"]
    expected = project.train(*settings, flags=["--root", "unbroken"])
    project.train(*settings, flags=["--until", "6 steps"])
    assert "records/00000008.png" in images_of(expected)
    assert images_of(project.train(*settings)) == images_of(expected)


def test_a_subclass_gets_finished_images(project):
    run = project.train(*SETTINGS, "task/name=painter.py:Framer")
    assert {len(pixels) for pixels in images_of(run).values()} == {81}


@pytest.mark.parametrize(
    ("action", "cause"), [("raise", "the toy broke"), ("SIGKILL", "was killed"), ("wait", "took more than 2 s")]
)
def test_an_image_that_fails_ends_the_run_after_its_checkpoint(project, monkeypatch, action, cause):
    monkeypatch.setattr(images, "DRAWING_SECONDS", 2 if action == "wait" else 60)
    result = project("train", "-m", *SETTINGS, code=1, TOY_FAULT=f"paint:4:{action}", TOY_FLAG="flag")
    assert cause in result.stderr
    assert only_run(project)["status"] == "failed"
    assert only_run(project)["step"] >= 4


def test_a_figure_is_an_image_and_anything_else_is_named(project):
    message = project("train", "-m", *SETTINGS, "task/name=painter.py:Charter", code=1, EMPTY="1").stderr
    assert "Images of step 4 failed, and a resume goes on without them" in message
    assert "image 'curve' is of the type list" in message
    run = project.train(*SETTINGS, "task/name=painter.py:Charter", flags=["--delete"])
    assert [len(pixels) for name, pixels in images_of(run).items() if name.startswith("curve")] == [100 * 50 * 3] * 3


def test_a_call_that_cannot_be_pickled_is_named(project):
    result = project("train", "-m", *SETTINGS, "task/name=painter.py:Closure", code=2)
    assert "shade cannot be drawn later" in result.stderr


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_a_kill_while_an_image_is_drawn_loses_nothing(project, processes):
    settings = [*SETTINGS, f"system/processes={processes}"]
    expected = project.train(*settings, flags=["--root", "unbroken"])
    process = project.spawn_held("train", "-m", *settings, at="paint:8")
    drawing = psutil.Process(int(wait_until(Path("flag").read_text)))
    process.kill()
    wait_until(lambda: not drawing.is_running() or drawing.status() == psutil.STATUS_ZOMBIE)
    wait_until(lambda: only_run(project)["status"] == "crashed")
    run = project.train(*settings)
    assert_same_run(run, expected)
    assert images_of(run) == images_of(expected)


@pytest.mark.slow
@pytest.mark.long
def test_a_signal_does_not_wait_for_a_stuck_image(project):
    process = project.spawn_held("train", "-m", *SETTINGS, at="paint:4")
    process.terminate()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM, errors
    assert "without some images of step 4" in errors
    assert (only_run(project)["status"], only_run(project)["step"] >= 4) == ("paused", True)
