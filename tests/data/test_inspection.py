"""What is found in a data set's images before a run, and how groups and folds are held out."""

import dataclasses

import numpy as np
import pytest
from drawn_sets import QUICK, discs, faces
from label_files import coco, devkit, edit, opened, write, write_images, yolo
from PIL import Image

from runner import InputError
from runner.config.keys import OF_ONE_DATA_SET
from runner.data.formats import validate
from runner.data.formats.class_folders import list_images
from runner.data.formats.holding_out import HoldOut
from runner.data.inspection import scan as scanning
from runner.data.inspection.findings import ImageFindings
from runner.data.pair_splits import PairSplits
from runner.data.pairs import PairData
from runner.data.pose_splits import PoseFiles
from runner.data.poses import PoseData
from runner.data.section import FolderData

DETECTOR = [
    "task/name=centernet",
    "data/root=set",
    "data/size=64",
    "model/width=8",
    "model/depth=1",
    "train/steps=1",
    "log/images=off",
]
DOG = [("dog", (10, 20, 50, 60))]


def texture(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (10, 12, 3), np.uint8)
    return Image.fromarray(noise).resize((200, 160), Image.Resampling.BICUBIC)


@pytest.fixture
def textured(project):
    """A VOC set of unlike images in `set`, and the folder of those."""
    splits = {"train": "abcd", "val": "ef", "test": "gh"}
    devkit(project.path / "set", **{split: dict.fromkeys(names, DOG) for split, names in splits.items()})
    for name in "abcdefgh":
        texture(ord(name)).save(project.path / "set" / "JPEGImages" / f"{name}.jpg")
    return project.path / "set" / "JPEGImages"


def test_altered_copies_are_found_among_many_and_nothing_else_is(tmp_path):
    changes = [
        lambda image: image.resize((90, 90)),
        lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
        lambda image: image.convert("L").point(lambda level: level * 0.6 + 40),
    ]
    for number in range(200):
        texture(number).save(tmp_path / f"{number}.png")
    for number, change in enumerate(changes):
        change(texture(number)).save(tmp_path / f"copy{number}.jpg", quality=30)
    for name, level in (("blank.png", 9), ("void.png", 10)):
        Image.new("L", (50, 50), level).save(tmp_path / name)
    train, val = ([f"{number}.png" for number in numbers] for numbers in (range(150), range(150, 200)))
    copies = [f"copy{number}.jpg" for number in range(len(changes))]
    found = ImageFindings.of(tmp_path, {"train": [*train, "blank.png"], "val": [*val, *copies, "void.png"]})
    assert [(a["image"], b["image"]) for a, b in found.near_duplicates] == list(zip(train, copies, strict=False))


def test_the_cache_of_a_scan_is_used_and_never_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MIN_AGE", -1)
    monkeypatch.setattr(scanning, "MIN_CACHED", 1)
    for name in "ab":
        texture(ord(name)).save(tmp_path / f"{name}.bmp")
    first, read, original = scanning.scan(tmp_path, ["a.bmp", "b.bmp"]), [], scanning._read
    monkeypatch.setattr(scanning, "_read", lambda path, *rest: read.append(path.name) or original(path, *rest))
    texture(ord("a")).save(tmp_path / "new.bmp")
    (tmp_path / "new.bmp").replace(tmp_path / "b.bmp")
    second = scanning.scan(tmp_path, ["a.bmp", "b.bmp"])
    assert read == ["b.bmp"]
    assert second.digests.tolist() == [first.digests[0]] * 2
    assert (second.thumbnails == first.thumbnails[0]).all()


def test_the_one_known_pair_of_bccd_is_its_only_one(real_data, project):
    (pair,) = project.json("data", real_data / "bccd")["near_duplicates"]
    assert sorted(copy["image"][-9:] for copy in pair) == ["00037.jpg", "00038.jpg"]


def test_train_and_eval_mention_what_data_calls_a_problem(project, textured):
    texture(ord("a")).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(textured / "g.jpg")
    Image.fromarray(np.random.default_rng(0).integers(7700, 7900, (80, 100), np.uint16)).save(textured / "b.jpg", "PNG")
    edit(textured.parent / "Annotations" / "c.xml", "dog", "Dog")
    report = project.json("data", "set", "--sheet", "sheet.png")
    assert Image.open(report["near_duplicates_sheet"]).width > 500
    assert len(report["problems"]) == 4
    for command in (("train", "-r", "a", "-m", *DETECTOR), ("eval", "a")):
        validate.report.cache_clear()  # as in a new process
        said = project(*command).stderr
        for words in ("val has no box of Dog", "differ only in spelling", "1 16-bit image(s)", "1 near-duplicate(s)"):
            assert words in "".join(report["problems"])
            assert words in said


def test_an_image_that_is_cut_short_is_refused_before_it_is_used(project, textured):
    (textured / "g.jpg").write_bytes((textured / "g.jpg").read_bytes()[:2000])
    assert "g.jpg: cannot be decoded" in project("train", "-r", "a", "-m", *DETECTOR).stderr
    assert "g.jpg (image file is truncated" in project.refuses("eval", "a", "--split", "test")
    assert "g.jpg" in project.refuses("train", "-m", *DETECTOR, "data/splits=train=train+test")
    cut = discs(project.path / "discs") / "red" / "red0.png"
    cut.write_bytes(cut.read_bytes()[:100])
    settings = ["task/name=classify", "data/root=discs", "data/test_share=0"]
    assert "red/red0.png" in project.refuses("train", "-m", *settings, *QUICK)


def test_a_split_with_nothing_to_learn_or_score_is_refused(project, textured):
    project("train", "-r", "a", "-m", *DETECTOR)
    for name in "efgh":
        edit(textured.parent / "Annotations" / f"{name}.xml", "<bndbox>", "<difficult>1</difficult><bndbox>")
    assert "marked difficult" in project.refuses("eval", "a", "--split", "test")
    assert "marked difficult" in project.refuses("train", "-m", *DETECTOR, "train/seed=1")
    write_images(project.path / "brush", images := dict.fromkeys("abcdef", DOG))
    path = coco(project.path / "brush" / "result.json", images)
    write(path, path.read_text().replace('"bbox"', '"iscrowd": 1, "bbox"'))
    assert "data/iscrowd=object" in project.json("data", "brush")["problems"][0]
    assert "data/iscrowd=object" in project.refuses("train", "-m", *DETECTOR, "data/root=brush")
    assert project.train(*DETECTOR, "data/root=brush", "data/iscrowd=object")["status"] == "finished"


def names_by_split(kind, root, **keys):
    """The file names in `train` and `val` of a new set of this `kind`. The number in each ends with its group."""
    splits = ("train", "val")
    if kind == "boxes":
        if not root.exists():
            write_images(root, images := {f"frame{number}": DOG for number in range(40)})
            yolo(root, images)
        return [set(opened(root, **keys).labels(split).names.tolist()) for split in splits]
    if kind == "keypoints":
        root.exists() or faces(root, count=40)
        return [{found.image for found in PoseFiles(PoseData(root=root, **keys)).objects(split)} for split in splits]
    root.exists() or discs(root, (20, 20))
    if kind == "classes":
        listed = list_images(FolderData(root=root, test_share=0, **keys)).splits
        return [{name for names in listed[split].values() for name in names} for split in splits]
    names = sorted(path.relative_to(root).as_posix() for path in root.glob("*/*.png"))
    table = write(root / "pairs.csv", "".join(f"{a},{b},{int(a[0] == b[0])}\n" for a in names for b in names if a < b))
    return [set(PairSplits(PairData(root=table, test_share=0, **keys)).photos(split).names) for split in splits]


@pytest.mark.parametrize("kind", ["boxes", "classes", "keypoints", "pairs"])
def test_groups_stay_whole_and_each_image_is_in_one_fold(tmp_path, kind):
    root, group = tmp_path / "set", r"(\d)\.\w+$"
    folds = [names_by_split(kind, root, group=group, fold=f"{number}/5") for number in range(1, 6)]
    plain = [names_by_split(kind, root, fold=f"{number}/4") for number in range(1, 5)]
    for train, val in [names_by_split(kind, root, group=group), *folds]:
        assert len(train | val) == 40
        assert not {name[-5] for name in train} & {name[-5] for name in val}
    for divided, size in ((folds, 8), (plain, 10)):
        assert [(len(train), len(val)) for train, val in divided] == [(40 - size, size)] * len(divided)
        assert len(set.union(*(val for _, val in divided))) == 40
    with pytest.raises(InputError, match="matches no image's name"):
        names_by_split(kind, root, group="^patient")
    with pytest.raises(InputError, match="needs 11 groups, and there are 10"):
        names_by_split(kind, root, group=group, fold="1/11")


@pytest.mark.parametrize("kind", ["boxes", "classes", "keypoints", "pairs"])
def test_identical_files_can_be_kept_on_one_side(tmp_path, kind):
    root = tmp_path / "set"
    names = sorted(set.union(*names_by_split(kind, root)))
    ending = {digit: [name for name in names if name[-5] == str(digit)] for digit in range(10)}
    for original, copy in (pair for n in (0, 2, 4, 6) for pair in zip(ending[n], ending[n + 1], strict=True)):
        (root / copy).write_bytes((root / original).read_bytes())

    def leaks(splits):
        return len(set.intersection(*({(root / name).read_bytes() for name in side} for side in splits)))

    for keys in ({}, {"fold": "1/3"}, {"fold": "1/3", "group": r"(\d)\.\w+$"}):
        assert leaks(names_by_split(kind, root, **keys))
        train, val = names_by_split(kind, root, group_copies=True, **keys)
        assert (leaks([train, val]), len(train | val)) == (0, 40)
        assert "group" not in keys or not {name[-5] for name in train} & {name[-5] for name in val}
    folds = [names_by_split(kind, root, group_copies=True, fold=f"{number}/3")[1] for number in (1, 2, 3)]
    assert sorted(name for fold in folds for name in fold) == names


def test_folds_pool_the_datas_own_val_and_leave_its_test(textured):
    source = opened(textured.parent, fold="2/3")
    assert [len(source.labels(split)) for split in ("train", "val", "test")] == [4, 2, 2]
    assert "data/group has no effect" in opened(textured.parent, group=".").notes[0]


def test_a_sweep_cross_validates(project):
    discs(project.path / "discs", (10, 10))
    settings = ["task/name=classify", "data/root=discs", "train/steps=2", "log/images=off", *QUICK]
    runs = [project.train(*settings, f"data/fold={n}/2", f"optim/lr={lr}") for lr in (0.1, 0.01) for n in (1, 2)]
    project.train(*settings, "data/fold=1/2", "optim/lr=0.5")
    project.train(*settings)
    groups = project.json("best", "--across-folds")
    assert sorted(group["count"] for group in groups) == [1, 2, 2]
    (first,) = (group for group in groups if group["config"]["optim"]["lr"] == 0.1)
    assert first["mean"] == pytest.approx(np.mean([run["best"]["value"] for run in runs[:2]]))
    assert project("best", "--across-folds").stdout.count("mean accuracy") == 2
    assert "as in 2/5" in project.refuses("train", "-m", *settings, "data/fold=0/5")


def test_runner_data_finds_near_duplicates_in_class_folders(project):
    names = ["train/cat/a.jpg", "train/dog/b.jpg", "val/cat/c.jpg", "val/dog/d.jpg"]
    for name, image in zip(names, [texture(0), texture(1), texture(2), texture(1).resize((90, 70))], strict=True):
        (file := project.path / "set" / name).parent.mkdir(parents=True)
        image.save(file)
    report = project.json("data", "set", "--sheet", "sheet.png")
    assert report["splits"]["val"] == {"images": 2, "classes": {"cat": 1, "dog": 1}}
    assert [[copy["image"] for copy in pair] for pair in report["near_duplicates"]] == [names[1::2]]
    assert Image.open(report["near_duplicates_sheet"]).width > 500
    assert "1 problem" in project("data", "set").stdout


def test_every_way_of_holding_out_is_known_to_belong_to_one_data_set():
    """Otherwise a finetune onto other data would keep it, and thresholds would take it for a change of the model."""
    assert {f"data/{field.name}" for field in dataclasses.fields(HoldOut)} <= set(OF_ONE_DATA_SET)
