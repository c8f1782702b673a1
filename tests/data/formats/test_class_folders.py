"""Class folders, and the images that are held out of them."""

import shutil
from collections import Counter

import pytest
from drawn_sets import disc, discs, shared
from hypothesis import given
from hypothesis import strategies as st

from runner import InputError
from runner.data.formats.class_folders import ClassFolders, find_classes, list_images
from runner.data.formats.splits import split_by_name
from runner.data.section import FolderData

NAMES = st.lists(st.text("abcé 1.", min_size=1, max_size=6), min_size=1, max_size=40, unique=True)


def opened(root, **keys):
    data = FolderData(root=root, **keys)
    return ClassFolders(data, find_classes(data))


def sizes(root, **keys):
    splits = list_images(FolderData(root=root, **keys)).splits
    return {split: sum(map(len, classes.values())) for split, classes in splits.items()}


@given(NAMES, st.randoms())
def test_splits_depend_on_names_alone_and_a_new_image_moves_at_most_two(names, rng):
    splits_of = dict(zip(names, split_by_name(names, 0.2, 0.2), strict=True))
    counts = Counter(splits_of.values())
    assert counts["train"] >= 1
    assert counts["test"] == round(len(names) / 5)
    rng.shuffle(names)
    assert split_by_name([f"elsewhere/{name}" for name in names], 0.2, 0.2) == [splits_of[name] for name in names]
    grown = split_by_name([*names, "new"], 0.2, 0.2)
    assert sum(splits_of[name] != split for name, split in zip(names, grown, strict=False)) <= 2
    assert [split == "test" for split in split_by_name(names, 0.2, 0.5)] == [
        splits_of[name] == "test" for name in names
    ]


def test_copies_of_a_photo_stay_together():
    splits_of = split_by_name([f"{photo}_jpg.rf.{copy}.jpg" for photo in range(10) for copy in "ab"], 0.2, 0.2)
    assert splits_of[::2] == splits_of[1::2]
    assert splits_of.count("test") == 4


def test_the_hold_out_is_stratified_and_reported(tmp_path, caplog):
    folders = opened(discs(tmp_path, (25, 10, 5)))
    counts = {split: Counter(folders.photos(split).class_ids.tolist()) for split in ("train", "val", "test")}
    assert counts == {"train": {2: 16, 1: 6, 0: 3}, "val": {2: 4, 1: 2, 0: 1}, "test": {2: 5, 1: 2, 0: 1}}
    assert "8 as test and 7 as val" in caplog.text
    assert sizes(tmp_path, test_share=1) == {"test": 40}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train", "valid", "test"], {"train": 10, "val": 10, "test": 10}),
        (["Training", "Validation"], {"train": 10, "val": 10}),
        (["train", "test"], {"train": 8, "val": 2, "test": 10}),
        (["train"], {"train": 6, "val": 2, "test": 2}),
    ],
)
def test_split_folders(tmp_path, folders, expected):
    for name in folders:
        discs(tmp_path / name, (5, 5))
    assert sizes(tmp_path) == expected


def test_train_may_be_a_class(tmp_path):
    for name in ("bus/1.png", "train/2.JPG", "bus/deep/3.png"):
        disc(tmp_path / name)
    assert opened(tmp_path).photos("train").names.tolist() == ["bus/1.png", "bus/deep/3.png", "train/2.JPG"]


def test_what_cannot_be_used_is_left_out_and_reported(tmp_path, caplog):
    before = opened(discs(tmp_path / "a")).photos("train").names.tolist()
    root = discs(tmp_path / "b")
    (root / before[0]).write_text("no image")
    (root / "red/notes.txt").touch()
    (root / "red/.DS_Store").touch()
    (root / "empty").mkdir()
    disc(root / "loose.png")
    assert opened(root).photos("train").names.tolist() == before[1:]
    for text in (f"{before[0]}: left out", "red/notes.txt", "empty holds no images", "loose.png"):
        assert text in caplog.text
    assert ".DS_Store" not in caplog.text


def test_the_fingerprint_follows_files_and_labels_but_not_the_root(tmp_path):
    for split in ("train", "val"):
        discs(tmp_path / "a" / split, (2, 2))
    root = shutil.copytree(tmp_path / "a", tmp_path / "b")
    seen = {opened(tmp_path / "a").fingerprint("val"), opened(root, classes=("red", "green")).fingerprint("val")}
    assert len(seen) == 1
    moved = (root / "val/red/red0.png").rename(root / "val/green/red0.png")
    seen.add(opened(root).fingerprint("val"))
    moved.write_bytes(moved.read_bytes() + b"\0")
    assert len(seen | {opened(root).fingerprint("val")}) == 3


def test_refusals(tmp_path):
    discs(tmp_path / "set", (2, 2))
    for name in ("val", "valid"):
        discs(tmp_path / "twice" / name, (1,))
    for root, keys, message in [
        ("gone", {}, "is no folder"),
        ("set/red", {}, "no class folders"),
        ("set", {"classes": ("red", "gren")}, "Did you mean green"),
        ("set", {"classes": ("red",)}, "only the class red"),
        ("twice", {}, "both val and valid"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(tmp_path / root, **keys)
    with pytest.raises(InputError, match="the model knows cat, dog"):
        ClassFolders(FolderData(root=tmp_path / "set"), ["cat", "dog"]).photos("train")


def test_the_clothing_set():
    assert sizes(shared("clothing")) == {"train": 218, "val": 55, "test": 68}
