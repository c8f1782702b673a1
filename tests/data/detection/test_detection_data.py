import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError

from runner import InputError
from runner.data.detection.shapes import Shapes
from runner.data.section import DetectionData


@pytest.mark.parametrize("size", [["320", "240"], ["320x240"], ["320", "x", "240"], "320X240", (320, 240)])
def test_spellings_of_a_size_are_one_value(size):
    assert DetectionData(root="x", size=size).size == (320, 240)


@pytest.mark.parametrize("size", [["320"], "320", 320])
def test_one_side_is_a_square(size):
    assert DetectionData(root="x", size=size).size == (320, 320)


@pytest.mark.parametrize(
    "wrong", [{"size": s} for s in ("320x", "99 99 99", "big", "8", [])] + [{"classes": ["a"] * 2}]
)
def test_wrong_data_settings_are_refused(wrong):
    with pytest.raises(ValidationError):
        DetectionData(root="x", **wrong)


def test_a_root_is_the_generated_set_or_a_path():
    assert DetectionData(root="generated:shapes").root == "generated:shapes"
    assert DetectionData(root="shapes").root == Path("shapes")


def test_shapes_are_repeatable_disjoint_and_tightly_boxed():
    shapes, seen = Shapes(), set()
    for split in ("train", "val", "test"):
        labels = shapes.labels(split)
        assert labels.digest() == Shapes().labels(split).digest()
        for index, name in enumerate(labels.names[:10]):
            pixels = shapes.pixels(name)
            assert np.array_equal(pixels, Shapes().pixels(name))
            seen.add(pixels.tobytes())
            bright = pixels.max(2) > 150
            for left, top, right, bottom in labels.corners[labels.rows(index)].astype(int):
                inside = bright[top:bottom, left:right]
                assert all(edge.any() for edge in (inside[0], inside[-1], inside[:, 0], inside[:, -1]))
                inside[:] = False
            assert not bright.any()
    assert len(seen) == 30


def test_only_training_samples_depend_on_the_global_seed(centernet):
    task = centernet()

    def image(split, seed):
        random.seed(seed)
        return task.dataset(split)[3][0].image

    assert torch.equal(image("train", 1), image("train", 1))
    assert not torch.equal(image("train", 1), image("train", 2))
    assert torch.equal(image("val", 1), image("val", 2))


def test_classes_are_sorted_unless_chosen(pets, centernet):
    assert centernet(pets.root).classes == ["cat", "dog"]
    assert centernet(pets.root, classes=["dog", "cat"]).dataset("train")[0][1].labels.tolist() == [0, 1]
    assert centernet(pets.root, classes=["cat"]).dataset("train")[0][1].boxes.tolist() == [[60, 10, 90, 40]]
    with pytest.raises(InputError, match="Did you mean dog"):
        centernet(pets.root, classes=["dogs"])


def test_other_data_is_matched_to_a_model_by_class_name(pets, centernet, caplog):
    assert centernet(pets.root, info={"classes": ["ant", "dog"]}).dataset("val")[0][1].labels.tolist() == [1]
    assert "left out the boxes of cat" in caplog.text
    with pytest.raises(InputError, match="has only cat, dog, and the model detects ant"):
        centernet(pets.root, info={"classes": ["ant"]}).dataset("val")


def test_a_missing_split_is_none(pets, centernet):
    assert centernet(pets.root).dataset("test") is None
    assert centernet(pets.root).fingerprint("test") is None


def test_a_fingerprint_follows_the_data_alone(pets, centernet, tmp_path):
    first = centernet(pets.root).fingerprint("val")
    moved = shutil.copytree(pets.root, tmp_path / "moved")
    assert centernet(moved, size=96, classes=["dog", "cat"], stride=4).fingerprint("val") == first
    seen = {first}
    for old, new in ((">45<", ">46<"), (">cat<", ">dog<"), ("<difficult>1", "<difficult>0")):
        pets.xml("b").write_text(pets.xml("b").read_text().replace(old, new))
        seen.add(centernet(pets.root).fingerprint("val"))
    Image.effect_mandelbrot((100, 80), (-2, -1, 1, 1), 20).save(pets.root / "JPEGImages" / "b.jpg")
    seen.add(centernet(pets.root).fingerprint("val"))
    assert len(seen) == 5
