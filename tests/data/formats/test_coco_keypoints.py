"""The COCO keypoints reader, and crops that keep points on their pixels."""

import copy
import random
import shutil

import numpy as np
import pytest
from drawn_sets import faces, shared, write_coco
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from runner import InputError
from runner.data.formats.coco_keypoints import flip_order
from runner.data.pose_splits import PoseFiles, describe
from runner.data.poses import PoseData, PoseSet
from runner.data.views import View, ViewAugment

POINTS = ["left_eye", "right_eye", "nose"]
JUNK = st.sampled_from([None, "", "x", -1, 7, 1.5, [], [1], {}, True, float("nan"), [[0, 9]]])


def packed(root, split="train"):
    data = PoseData(root=root)
    info = describe(data)
    return PoseFiles(data).packed(split, info["classes"], info["keypoints"])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("faces")
    faces(root, "val", 1)
    return root, faces(root, "train", 3)


@given(st.lists(st.tuples(st.floats(0, 80), st.floats(0, 80), st.integers(0, 2)), min_size=2, max_size=2), st.data())
def test_points_and_flags_are_read_back(small, points, data):
    root, content = small[0], copy.deepcopy(small[1])
    spell = data.draw(st.sampled_from([int, float, str]))
    flat = [value for point in points for value in point]
    content["annotations"][1] |= {"keypoints": [*flat, 5, 6, 1], "image_id": spell(1), "category_id": spell(1)}
    write_coco(root, content)
    assert packed(root).points[1].tolist() == [list(p) if p[2] else [0, 0, 0] for p in [*points, (5, 6, 1)]]


@given(st.sampled_from(["images", "annotations", "categories"]), JUNK, st.data())
def test_a_damaged_field_gives_objects_or_a_message(small, table, junk, data):
    root, content = small[0], copy.deepcopy(small[1])
    content[table][0][data.draw(st.sampled_from(sorted(content[table][0])))] = junk
    write_coco(root, content)
    try:
        assert np.isfinite(packed(root).points).all()
    except InputError as error:
        assert "keypoints_train.json" in str(error) or "The val split" in str(error)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keypoints": [1, 2, 2]}, "annotation 2 has 3 numbers"),
        ({"keypoints": [1, 2, 0.9] * 3}, "the visibility 0.9"),
        ({"bbox": None}, "no bbox"),
        ({"category_id": 9}, "not among the categories"),
        ({"bbox": [1, "wide", 3, 4]}, "annotations 2 bbox 2"),
    ],
)
def test_refusals(small, change, message):
    root, content = small[0], copy.deepcopy(small[1])
    content["annotations"][1] |= change
    write_coco(root, content)
    with pytest.raises(InputError, match=message):
        packed(root)


def test_what_cannot_be_used_is_left_out_and_reported(tmp_path, caplog):
    faces(tmp_path, "val", 1)
    content = faces(tmp_path, count=7)
    (tmp_path / "train/train0.png").unlink()
    (tmp_path / "train/train1.png").write_text("no image")
    content["images"][2]["width"] = 200
    for number, change in enumerate([{"keypoints": [0] * 9}, {"image_id": 99}, {"bbox": [1, 1, 0, 0]}], 3):
        content["annotations"][number] |= change
    write_coco(tmp_path, content)
    assert packed(tmp_path).images.tolist() == ["train/train6.png"]
    for text in ("not found", "cannot be read", "placed on 200x80", "no labelled", "not among the images", "no size"):
        assert text in caplog.text


def test_a_lone_file_holds_out_val_and_the_fingerprint_follows_the_points(tmp_path):
    content = faces(tmp_path / "a", count=10)
    root = shutil.copytree(tmp_path / "a", tmp_path / "b")
    train, val = (packed(root / "annotations/keypoints_train.json", split) for split in ("train", "val"))
    assert (len(val.images), len({*train.images, *val.images}), len(train.images)) == (2, 10, 8)
    assert packed(tmp_path / "a").digest(POINTS) == train.digest(POINTS)
    for annotation in content["annotations"]:
        annotation["keypoints"][0] += 1
    write_coco(root, content)
    assert packed(root).digest(POINTS) != train.digest(POINTS)


def test_flip_pairs(tmp_path):
    for pair in ["left_eye right_eye", "LeftEar RightEar", "hip_l hip_r", "LKnee RKnee", "L-toe R-toe", "pawL pawR"]:
        assert flip_order(["tail", *pair.split()]) == [0, 2, 1]
    assert flip_order(["lib", "rib", "left_fin"]) == [0, 1, 2]
    assert flip_order(["left", "right", "a", "b"], ["a=b"]) == [1, 0, 3, 2]
    assert flip_order(["left", "right", "a"], ["a=left"]) == [2, 1, 0]
    faces(tmp_path, count=2)
    with pytest.raises(InputError, match="Did you mean nose"):
        describe(PoseData(root=tmp_path, flip_pairs=("nos=left_eye",)))


def test_points_stay_on_their_pixels_and_left_stays_left(tmp_path):
    faces(tmp_path, count=5)
    augment = ViewAugment(vertical_flip=0.5, rotation=180, colour=0, shift=0.05, scale=(0.8, 1.1))
    samples = PoseSet(packed(tmp_path), PoseData(root=tmp_path, size=(64, 80), padding=1.5), [1, 0, 2], augment)
    random.seed(0)
    for index in range(40):
        image, points, labelled, _ = samples[index % 4]
        assert labelled.all()
        assert [image[:, y, x].tolist() for x, y in points.long()] == [[255] * 3, [255] * 3, [255, 0, 0]]
        (ax, ay), (bx, by) = points[0] - points[1], points[2] - points[1]
        assert ax * by - ay * bx > 0


def test_plain_views():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    image, box = Image.fromarray(pixels), (0, 0, 64, 32)
    crop, padded = (
        View.of(box, size, fit).render(image) for size, fit in [((32, 32), "crop"), ((64, 64), "letterbox")]
    )
    assert np.array_equal(crop.permute(1, 2, 0), pixels[:, 16:48])
    assert np.array_equal(padded.permute(1, 2, 0)[16:48], pixels)
    assert padded[:, :16].unique().tolist() == [114]
    assert View.of((90, 90, 99, 99), (32, 32), "stretch").render(image).unique().tolist() == [114]


def test_the_glue_set():
    root = shared("glue_keypoints")
    assert [packed(root, split).points.shape for split in ("train", "val")] == [(185, 2, 3), (41, 2, 3)]
