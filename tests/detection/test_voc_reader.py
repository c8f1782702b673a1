import logging
import shutil
from collections import Counter
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from runner import InputError
from runner.data.images import read_image
from runner.data.labels import Box
from runner.data.sources import open_source
from runner.data.voc import read_annotation

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def boxes_of(labels, index=0):
    rows = labels.rows(index)
    pairs = zip(labels.class_ids[rows], labels.corners[rows].tolist(), strict=True)
    return [(labels.classes[i], tuple(corners)) for i, corners in pairs]


@pytest.mark.parametrize(
    ("file", "boxes"),
    [
        ("voc_parts.xml", [Box("cat", (1, 2, 3, 4)), Box("person", (4, 5, 6, 7))]),
        ("voc_no_size.xml", [Box("bird", (4, 4, 8, 8))]),
        ("voc_roboflow_order.xml", [Box("label_0", (2, 1, 5, 2))]),
        ("voc_cvat_floats.xml", [Box("cow", (2, 2, 459, 334))]),
        ("voc_no_objects.xml", []),
    ],
)
def test_files_as_tools_write_them(real_data, file, boxes):
    assert list(read_annotation(real_data / "labels" / file).boxes) == boxes


def test_difficult_is_read(real_data):
    boxes = read_annotation(real_data / "labels" / "voc_difficult.xml").boxes
    assert len(boxes) == 2
    assert [box.name for box in boxes if box.difficult] == ["car"]


@pytest.mark.parametrize(
    ("split", "images", "counts", "faulty"),
    [
        ("train", 205, {"Platelets": 209, "RBC": 2381, "WBC": 214}, "BloodImage_00343.xml"),
        ("val", 87, {"Platelets": 83, "RBC": 967, "WBC": 87}, "BloodImage_00338.xml"),
    ],
)
def test_bccd_is_read_whole_but_for_its_empty_boxes(real_data, split, images, counts, faulty):
    labels = open_source(real_data / "bccd").labels(split)
    assert len(labels) == images
    assert Counter(labels.classes[i] for i in labels.class_ids) == counts
    (problem,) = labels.problems
    assert faulty in problem


@pytest.mark.parametrize(("folder", "kind"), [("cones_yolo", "YOLO"), ("numbers_coco", "COCO")])
def test_other_formats_are_refused_by_name(real_data, folder, kind):
    with pytest.raises(InputError, match=f"{kind}.*Convert it to a Pascal VOC"):
        open_source(real_data / folder)


@pytest.mark.parametrize(("file", "kind"), [("cvat_native.xml", "CVAT"), ("vott_export.csv", "CSV")])
def test_other_label_files_are_refused_by_name(real_data, tmp_path, file, kind):
    shutil.copy(real_data / "labels" / file, tmp_path)
    with pytest.raises(InputError, match=kind):
        open_source(tmp_path)


def test_a_wrong_root_is_explained(pets, tmp_path):
    with pytest.raises(InputError, match=r"does not exist.*data/root=PATH"):
        open_source(tmp_path / "nowhere")
    with pytest.raises(InputError, match="holds no labels"):
        open_source(tmp_path)
    for near in (pets.root.parent, pets.root / "JPEGImages"):
        with pytest.raises(InputError) as error:
            open_source(near)
        assert f"but {pets.root} is" in str(error.value)


def test_training_needs_a_validation_split_with_objects(pets, centernet):
    pets.listing("val").unlink()
    with pytest.raises(InputError, match=r"no val split.*val\.txt"):
        centernet(pets.root)
    pets.add("val", "nothing")
    with pytest.raises(InputError, match=r"val split .* has no objects"):
        centernet(pets.root)
    pets.listing("val").write_text("unknown\n")
    with pytest.raises(InputError, match=r"No image of .*val\.txt can be used.*unknown"):
        centernet(pets.root)


def test_what_is_left_out_is_reported_once_by_file(pets, centernet, caplog):
    pets.add("train", "flat", ("dog", (5, 5, 5, 30)), ("cat", (-4, 70, 120, 90)))
    for stem in ("lost", "broken", "unlabelled"):
        pets.add("train", stem, ("dog", (1, 1, 9, 9)))
    (pets.root / "JPEGImages" / "lost.jpg").unlink()
    (pets.root / "JPEGImages" / "broken.jpg").write_text("no picture")
    pets.xml("unlabelled").unlink()
    with caplog.at_level(logging.WARNING):
        centernet(pets.root).fingerprint("train")
        labels = centernet(pets.root).dataset("train").labels
    assert labels.names.tolist() == ["JPEGImages/a.jpg", "JPEGImages/empty.jpg", "JPEGImages/flat.jpg"]
    assert boxes_of(labels, 2) == [("cat", (0, 70, 100, 80))]
    for file, message in zip(("flat.xml", "lost.xml", "broken.jpg", "unlabelled"), caplog.messages, strict=True):
        assert file in message


def test_lists_and_names_as_people_save_them(pets):
    pets.add("train", "día 1.2", ("dog", (1, 2, 30, 40)))
    (pets.root / "JPEGImages" / "a.jpg").rename(pets.root / "JPEGImages" / "a.JPG")
    pets.listing("train").write_bytes("\ufeffa \r\n\r\nJPEGImages\\empty.jpg\r\ndía 1.2\r\na".encode())
    labels = open_source(pets.root).labels("train")
    assert labels.names.tolist() == ["JPEGImages/a.JPG", "JPEGImages/empty.jpg", "JPEGImages/día 1.2.jpg"]
    assert labels.problems == ("ImageSets/Main/train.txt: left out a repeat of a",)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<annotation>", '<!DOCTYPE a [<!ENTITY pet "dog">]><annotation>', "entities"),
        ("</annotation>", "", "as XML"),
        (">10<", ">10,5<", r"object 1 \(dog\) has <xmin> '10,5'"),
        (">10<", ">nan<", "'nan'"),
        ("<ymin>20</ymin>", "", "no <ymin>"),
        ("<name>cat</name>", "", "object 2 has no <name>"),
        ("<difficult>0", "<difficult>maybe", "Write 0 or 1"),
        ("object>", "item>", "box outside any <object>"),
    ],
)
def test_a_malformed_file_is_named(pets, old, new, message):
    pets.xml("a").write_text(pets.xml("a").read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"a\.xml.*{message}"):
        open_source(pets.root).labels("train")


def test_boxes_lie_in_the_upright_image_and_a_wrong_size_is_reported(pets):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 80)).save(pets.root / "JPEGImages" / "a.jpg", exif=exif)
    size = "<size><width>100</width><height>80</height></size>"
    pets.xml("a").write_text(pets.xml("a").read_text().replace("<filename>", size + "<filename>"))
    source = open_source(pets.root)
    labels = source.labels("train")
    assert source.pixels(labels.names[0]).shape == (100, 80, 3)
    assert boxes_of(labels)[1] == ("cat", (60, 10, 80, 40))
    assert "states 100x80 for an image of 80x100" in labels.problems[0]


@pytest.mark.parametrize(("mode", "fill"), [("L", 90), ("RGBA", (90, 90, 90, 255)), ("I;16", 90 * 257)])
def test_images_of_any_mode_become_rgb(tmp_path, mode, fill):
    Image.new(mode, (4, 3), fill).save(tmp_path / "image.png")
    assert np.array_equal(read_image(tmp_path / "image.png"), np.full((3, 4, 3), 90))


names = st.text("abéß猫 &<-_7", min_size=1, max_size=6).map(str.strip).filter(bool)
quarters = st.integers(-80, 480).map(lambda value: value / 4)


@quick
@given(st.lists(st.tuples(names, st.tuples(quarters, quarters, quarters, quarters), st.booleans()), max_size=6))
def test_every_box_is_either_clipped_or_reported(new_voc, objects):
    voc = new_voc()
    voc.add("train", "a", *((escape(name), corners, difficult) for name, corners, difficult in objects))
    labels = open_source(voc.root).labels("train")
    clipped = [(name, tuple(np.clip(box, 0, (100, 80, 100, 80))), hard) for name, box, hard in objects]
    kept = [(name, box, hard) for name, box, hard in clipped if box[0] < box[2] and box[1] < box[3]]
    assert boxes_of(labels) == [(name, box) for name, box, _ in kept]
    assert labels.difficult.tolist() == [hard for *_, hard in kept]
    assert len(labels.problems) == len(objects) - len(kept)


@quick
@given(st.integers(0, 170), st.integers(1, 30), st.binary(max_size=4))
def test_a_damaged_file_gives_its_box_or_an_input_error(new_voc, start, length, patch):
    voc = new_voc()
    voc.add("train", "a", ("dog", (10, 20, 50, 60)))
    whole = voc.xml("a").read_bytes()
    voc.xml("a").write_bytes(whole[:start] + patch + whole[start + length :])
    try:
        boxes = read_annotation(voc.xml("a")).boxes
    except InputError as error:
        assert "a.xml" in str(error)
    else:
        assert len(boxes) == 1
