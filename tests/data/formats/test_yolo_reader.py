"""The YOLO reader."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import TRAIN, VAL, boxes_by_image, boxes_of, opened, write, write_images, yolo

from runner import InputError
from runner.data.formats.yolo import read_rows

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@pytest.fixture
def roboflow(tmp_path):
    for split, images in (("train", TRAIN), ("valid", VAL)):
        write_images(tmp_path / "set" / split / "images", images)
        yolo(tmp_path / "set" / split / "labels", images)
    write(tmp_path / "set" / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [dog, cat]")
    return tmp_path / "set"


def test_a_polygon_row_is_its_bounds(real_data):
    file = real_data / "labels" / "yolo_mixed_polygon.txt"
    points = np.array(file.read_text().splitlines()[1].split()[1:], float).reshape(-1, 2)
    boxes = read_rows(file, ("pakcoy",))
    assert len(boxes) == 4
    assert boxes[1].corners == (*points.min(0), *points.max(0))


def test_an_empty_file_is_background_and_predictions_are_refused(real_data):
    assert read_rows(real_data / "labels" / "yolo_empty.txt", ("elephant",)) == []
    with pytest.raises(InputError, match="line 1: 6 columns are a prediction"):
        opened(real_data / "labels" / "yolo_six_columns.txt")


def test_paths_of_another_machine_fall_back_and_say_so(real_data, roboflow):
    write(roboflow / "data.yaml", (real_data / "labels" / "yolo_windows_paths.yaml").read_text())
    write(roboflow / "valid" / "labels" / "d.txt", "")
    source = opened(roboflow)
    assert boxes_by_image(source.labels("val")) == {"d": [], "e": [("cells", (50, 40, 100, 80))]}
    assert "read train/images beside it" in source.notes[0]
    assert "for test, which was not found" in source.notes[2]
    assert source.labels("test") is None


def test_two_dots_lead_beside_the_file_first(real_data, roboflow):
    write(roboflow / "data.yaml", (real_data / "labels" / "yolo_dotdot.yaml").read_text())
    write_images(roboflow.parent / "valid" / "images", "x")
    source = opened(roboflow)
    assert source.labels("val").names.tolist() == ["valid/images/d.jpg", "valid/images/e.jpg"]
    assert (source.labels("val").classes, source.notes) == (("label_0", "label_1"), ())


def test_names_by_key_and_a_path_from_the_file(real_data, tmp_path):
    file = shutil.copy(real_data / "labels" / "yolo_names_dict.yaml", tmp_path)
    write_images(tmp_path / "images" / "a-difficult subfolder", "a")
    write(tmp_path / "labels" / "a-difficult subfolder" / "a.txt", "1 .5 .5 1 1\n31 .5 .5 1 1")
    for root in (file, tmp_path):
        labels = opened(root).labels("train")
        assert [name for name, _ in boxes_of(labels)] == ["bicycle with space", "snowboard"]
        assert (len(labels.category_ids), labels.category_ids["snowboard"]) == (32, 32)


def test_darknets_data_prefix_is_not_on_disk(real_data, tmp_path):
    file = shutil.copy(real_data / "labels" / "darknet_obj.data", tmp_path)
    write(tmp_path / "obj.names", "\n".join(["dog", "cat", *"abcdefghijklmnopqr"]))
    write(tmp_path / "train.txt", "".join(f"data/obj_train_data/{name}.jpg\n" for name in TRAIN))
    write_images(tmp_path / "obj_train_data", TRAIN)
    yolo(tmp_path / "obj_train_data", TRAIN)
    assert boxes_by_image(opened(file, splits="test=train").labels("test")) == TRAIN


def test_a_real_export_is_read_whole(real_data):
    source = opened(real_data / "cones_yolo")
    splits = [source.labels(split) for split in ("train", "val", "test")]
    assert [(len(s), len(s.corners), s.problems) for s in splits] == [(145, 338, ()), (42, 99, ()), (21, 44, ())]


def test_class_names_stay_text(roboflow):
    write(roboflow / "data.yaml", "train: train\nval: valid\ntest:\nnames:\n  1: no\n  0: 007")
    assert opened(roboflow).labels("train").category_ids == {"007": 1, "no": 2}


def test_without_names_numbers_stand_in(roboflow):
    (roboflow / "data.yaml").unlink()
    source = opened(roboflow)
    assert source.labels("train").classes == ("0", "1")
    assert "numbers stand for them" in source.notes[0]


def test_keypoints_follow_the_box(roboflow):
    write(roboflow / "data.yaml", "val: valid/images\nkpt_shape: [2, 2]\nnames: [dog, cat]")
    write(roboflow / "valid" / "labels" / "d.txt", "1 0.25 0.25 0.4 0.375 0.1 0.1 0.9 0.9")
    assert boxes_by_image(opened(roboflow).labels("val")) == VAL


def test_lone_images_and_lone_labels_are_reported(roboflow):
    (roboflow / "train" / "labels" / "b.txt").unlink()
    (roboflow / "train" / "images" / "c.jpg").unlink()
    labels = opened(roboflow).labels("train")
    assert boxes_by_image(labels) == {"a": TRAIN["a"], "b": []}
    assert labels.problems == (
        "train/images: kept as background, having no label file: b.jpg",
        "train/labels/c.txt: left out, as its image was not found",
    )
    shutil.rmtree(roboflow / "train" / "labels")
    with pytest.raises(InputError, match=r"No image of .* has a label file"):
        opened(roboflow).labels("train")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 .5 .5 .2 .2 .9", "prediction"),
        ("0 .5 .5 .2", "4 columns"),
        ("0 50 40 20 20", "in pixels"),
        ("0 0,5 0,5 0,2 0,2", "point for decimals"),
        ("dog .5 .5 .2 .2", "'dog' is not a number"),
        ("2 .5 .5 .2 .2", "class 2 has no name"),
        ("-1 .5 .5 .2 .2", "not a whole number"),
        ("0 nan .5 .2 .2", "not a number"),
        ("0 .5 .5 .2 .2 .1 .1 2", "kpt_shape"),
    ],
)
def test_a_malformed_row_is_named(roboflow, row, message):
    write(roboflow / "train" / "labels" / "a.txt", f"0 .5 .5 .2 .2\n\n{row}")
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{message}"):
        opened(roboflow).labels("train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: train\nnc: 3\nnames: [dog, cat]", "states 3 classes and names 2"),
        ("train: train\nnames: dog cat", "does not name its classes"),
        ("train: train\nnames: {0: dog, 0: cat}", "key 0 appears twice"),
        ("train: train\nnames: [dog", "not valid YAML"),
        ("", "no YOLO description"),
    ],
)
def test_a_malformed_data_yaml_is_named(roboflow, text, message):
    write(roboflow / "data.yaml", text)
    with pytest.raises(InputError, match=rf"data\.yaml.*{message}"):
        opened(roboflow)


fractions = st.integers(0, 1000).map(lambda value: value / 1000)


@pytest.mark.slow
@quick
@given(
    st.lists(st.tuples(st.integers(0, 1), fractions, fractions, fractions, fractions), max_size=5),
    st.sampled_from(["{}", "{:.6f}", "{:e}"]),
    st.sampled_from([" ", "\t", "   "]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_rows_read_the_same_however_they_are_spelt(tmp_path_factory, rows, number, gap, end, mark):
    file = tmp_path_factory.mktemp("yolo") / "a.txt"
    file.write_bytes((mark + end.join(gap.join(map(number.format, row)) for row in rows)).encode())
    expected = [("ab"[c], (x - w / 2, y - h / 2, x + w / 2, y + h / 2)) for c, x, y, w, h in rows]
    assert [box[:2] for box in read_rows(file, ("a", "b"))] == expected


@quick
@given(st.integers(0, 20), st.integers(0, 8), st.binary(max_size=4))
def test_a_damaged_file_gives_its_box_or_an_input_error(tmp_path_factory, start, length, patch):
    file, whole = tmp_path_factory.mktemp("yolo") / "a.txt", b"1 0.5 0.25 0.125 0.75"
    file.write_bytes(whole[:start] + patch + whole[start + length :])
    try:
        assert len(read_rows(file, ("a", "b"))) == 1
    except InputError as error:
        assert "a.txt" in str(error)


def test_rows_that_could_all_be_keypoints_are_reported(roboflow):
    for file in (roboflow / "valid" / "labels").iterdir():
        write(file, "0 .25 .3 .3 .4 .2 .2 .3 .3")
    assert "kpt_shape" in " ".join(opened(roboflow).labels("val").problems)
    write(file, "0 .1 .1 .5 .1 .5 .5 .1 .5")
    assert not opened(roboflow).labels("val").problems


def test_a_misspelt_path_falls_back_to_the_splits_usual_folder(roboflow):
    write(roboflow / "data.yaml", "train: train/images\nvalid: vall/imgs\nnames: [dog, cat]")
    source = opened(roboflow)
    assert boxes_by_image(source.labels("val")).keys() == VAL.keys()
    assert "read valid/images beside it" in source.notes[0]


def test_a_path_may_start_at_the_home_directory(roboflow, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(roboflow))
    config = write(tmp_path / "elsewhere" / "data.yaml", "val: ~/valid/images\nnames: [dog, cat]")
    assert boxes_by_image(opened(config).labels("val")) == VAL
